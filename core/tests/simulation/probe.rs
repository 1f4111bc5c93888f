//! What a probe notes.

use std::time::Duration;

use sidelane::testing::{Note, Probe};
use sidelane::{Ending, Lag, Rights, TopicOptions, Window};

use crate::pair;

const SECOND: Duration = Duration::from_secs(1);

/// Takes its notes, and gives the names of their variants.
fn kinds(probe: &mut Probe) -> String {
    let name = |note: Note| format!("{note:?}").split([' ', '(']).next().unwrap().to_owned();
    probe.events.drain(..).map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn it_notes_every_event_in_order_and_holds_nothing() {
    let (mut sim, server, client, conn) = pair("");
    let accepted = sim.handler(server).connections[0];
    let window = Window::new(64, Rights::ALL).unwrap();
    window.write(0, b"granted").unwrap();
    let topic = sim.with(server, |_, cx| {
        cx.send_window(accepted, &window, b"key").unwrap();
        cx.topic("news", TopicOptions::new()).unwrap()
    });
    sim.settle();
    let Some(Note::Window { window: remote, header, .. }) = sim.handler(client).events.pop() else {
        panic!("no window was noted");
    };
    assert_eq!(header, b"key");
    sim.with(client, |_, cx| {
        let (into, from) = (cx.alloc(7).unwrap(), cx.alloc(1).unwrap());
        cx.read(&remote, 0, into, 1).unwrap();
        cx.write_notify(&remote, 8, from, 9, 2).unwrap();
    });
    sim.settle();
    sim.with(client, |_, cx| {
        cx.send_with_header(conn, b"head", b"body").unwrap();
        cx.subscribe(conn, "news", Lag::Hold).unwrap();
        cx.call(conn, 3, b"request", SECOND, 4).unwrap();
    });
    sim.advance(SECOND);
    sim.with(server, |_, cx| {
        cx.publish(topic, b"headline").unwrap();
        cx.close_topic(topic);
    });
    sim.settle();
    sim.with(server, |_, cx| cx.revoke(&window)).unwrap();
    sim.settle();
    assert_eq!(sim.stats(client).snapshot().workers[0].pool_used_bytes, 0);
    sim.drain(server, SECOND);
    sim.settle();
    sim.with(client, |_, cx| cx.close(conn));
    sim.settle();

    let noted = &sim.handler(server).events;
    assert!(matches!(noted[2], Note::Notified { conn, notice: 9, .. } if conn == accepted));
    assert!(matches!(&noted[3], Note::Message { header, body, .. }
        if header == b"head" && body == b"body"));
    assert_eq!(
        kinds(sim.handler(server)),
        "Request Connected Notified Message Joined Call Cancelled Left Revoked DrainBegun Closed Drained"
    );
    let noted = &sim.handler(client).events;
    assert!(
        matches!(&noted[1], Note::Done { token: 1, result: Ok(read), .. } if read == b"granted")
    );
    assert!(matches!(noted[6], Note::Unsubscribed { reason: Ending::TopicClosed, .. }));
    assert_eq!(
        kinds(sim.handler(client)),
        "Connected Done Done Subscribed Response Published Unsubscribed Draining Closed"
    );
}
