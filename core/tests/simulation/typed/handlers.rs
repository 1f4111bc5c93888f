//! Typed calls between handlers.

use sidelane::testing::{Node, Note, Simulation};
use sidelane::typed::{Dispatch, Failure, Method, StreamMethod};
use sidelane::{Cause, ConnId, Context, Event, Handler, Responder};

use super::*;
use crate::{ADDRESS, config};

const DIVIDE: Method<(i32, i32), i32> = Method::new("divide");
const LATER: Method<(), i32> = Method::new("later");
const TWICE: Method<(), i32> = Method::new("twice");

/// Both the server and the client.
#[derive(Default)]
struct Calculator {
    postponed: Vec<Responder>,
    results: Vec<Result<i32, CallError>>,
}

impl Handler for Calculator {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, body, .. } => Dispatch::new(responder, method, &body)
                .on(DIVIDE, |(a, b)| match b {
                    0 => Err(Failure::new(400, "division by zero")),
                    _ => Ok(cx.respond_typed(responder, DIVIDE, &(a / b))?),
                })
                .on(LATER, |()| {
                    self.postponed.push(responder);
                    Ok(())
                })
                .on(TWICE, |()| Ok(()))
                .on(TWICE, |()| Ok(()))
                .finish(cx),
            Event::Response { result, .. } => {
                self.results.push(result.and_then(|response| DIVIDE.decode_response(&response)));
            }
            _ => {}
        }
    }
}

fn pair() -> (Simulation, Node<Calculator>, Node<Calculator>, ConnId) {
    let mut sim = Simulation::new().unwrap();
    let [server, client] =
        [(); 2].map(|()| sim.start(&config(""), |_| Calculator::default()).unwrap());
    sim.listen(server, ADDRESS).unwrap();
    let conn = sim.connect(client, ADDRESS).unwrap();
    (sim, server, client, conn)
}

#[test]
fn each_bad_call_fails_alone_with_its_code() {
    let (mut sim, _, client, conn) = pair();
    sim.with(client, |_, cx| {
        cx.call_typed(conn, DIVIDE, &(1, 0), HOUR, 0).unwrap();
        cx.call_typed(conn, DIVIDE, &(i32::MIN, -1), HOUR, 0).unwrap();
        cx.call(conn, DIVIDE.number(), &[2], HOUR, 0).unwrap();
        cx.call(conn, 1, &[], HOUR, 0).unwrap();
        cx.call_typed(conn, DIVIDE, &(-84, 2), HOUR, 0).unwrap();
    });
    sim.settle();
    let results = &sim.handler(client).results;
    let codes = [400, CallError::PANICKED, CallError::UNDECODABLE, CallError::UNKNOWN_METHOD];
    assert_eq!(Vec::from_iter(results.iter().filter_map(code_of)), codes);
    assert_eq!(results[4], Ok(-42));
}

#[test]
fn a_response_can_come_later_and_is_checked() {
    let (mut sim, server, client, conn) = pair();
    for token in 0..2 {
        sim.with(client, |_, cx| cx.call_typed(conn, LATER, &(), HOUR, token).unwrap());
    }
    sim.advance(SECOND);
    assert_eq!(sim.handler(client).results, []);
    sim.with(server, |server, cx| {
        cx.respond_typed(server.postponed[0], LATER, &7).unwrap();
        cx.respond(server.postponed[1], &[0x80]).unwrap();
    });
    sim.settle();
    let results = &sim.handler(client).results[..];
    assert!(matches!(results, [Ok(7), Err(CallError::OutcomeUnknown(Cause::Undecodable(_)))]));
}

#[test]
#[should_panic(expected = r#"the methods "twice" and "twice" both have the number"#)]
fn a_call_that_two_methods_take_is_a_panic() {
    let (mut sim, _, client, conn) = pair();
    sim.with(client, |_, cx| cx.call_typed(conn, TWICE, &(), HOUR, 0).unwrap());
    sim.settle();
}

#[test]
fn a_streamed_method_has_typed_items_both_ways() {
    const SPLIT: StreamMethod<char, String, String, u8> = StreamMethod::new("split");
    let (mut sim, server, client, conn) = crate::pair("");
    sim.with(client, |_, cx| {
        let call = cx.stream_typed(conn, SPLIT, &',', SECOND, 0).unwrap();
        cx.send_client_item(call, SPLIT, &"a,b".into()).unwrap();
    });
    sim.settle();
    sim.with(server, |probe, cx| {
        let Some(Note::CallItem { item, .. }) = probe.events.last() else { panic!() };
        let (line, (responder, method, body)) = (SPLIT.decode_client_item(item), &probe.calls[0]);
        let split = |separator| {
            for word in line?.split(separator) {
                cx.send_server_item(*responder, SPLIT, &word.into())?;
            }
            Ok(cx.respond_typed(*responder, SPLIT, &2)?)
        };
        Dispatch::new(*responder, *method, body).on(SPLIT, split).finish(cx);
    });
    sim.settle();
    let probe = sim.handler(client);
    let words = probe.events.iter().filter_map(|note| match note {
        Note::ResponseItem { item, .. } => SPLIT.decode_server_item(item).ok(),
        _ => None,
    });
    assert_eq!(Vec::from_iter(words), ["a", "b"]);
    assert_eq!(SPLIT.decode_response(probe.responses[0].1.as_ref().unwrap()), Ok(2));
}
