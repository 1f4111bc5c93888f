//! Runs of small messages, which are packed by the sender and delivered from one tight loop.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use sidelane::{CloseReason, ConnId, Endpoint, Event, Message};

use crate::harness::*;

tests! {
    ALL: bursts_of_every_shape_arrive_in_order;
    SHM: a_pause_or_an_abort_takes_effect_in_the_middle_of_a_burst,
        a_panic_in_the_middle_of_a_burst_repeats_and_loses_nothing,
        keeping_stops_a_burst_at_the_connections_share,
        old_contents_of_the_ring_never_pass_for_a_frame,
        by_default_only_an_endpoints_first_rings_are_large,
        a_lone_message_is_there_at_the_next_poll_after_a_stream;
}

fn bursts_of_every_shape_arrive_in_order(net: &Net) {
    let (mut client, conn, _server) = net.pair("connection.ring=8KiB", Node::echo);
    let mut random = random();
    for _ in 0..if net.is_rdma() { 20 } else { 300 } {
        let (mut sent, mut shape) = (Vec::new(), (0, 0));
        for n in 0..random.usize(1..60) {
            if random.u8(..4) == 0 {
                shape = (random.usize(..=16).saturating_sub(8), random.usize(..100));
            }
            let (header, body) = (payload(shape.0, n), payload(shape.1, n + 1));
            client.insist(|client| client.send_with_header(conn, &header, &body)).unwrap();
            sent.push((header, body));
        }
        for expected in sent {
            assert_eq!(
                wait_for!(client, Seen::Message(_, header, body) => (header, body)),
                expected
            );
        }
    }
}

/// A sender and a receiver on this thread, so that a whole burst is there before the first poll.
struct Pair {
    sender: Node,
    sending: ConnId,
    receiver: Node,
    receiving: ConnId,
}

impl Pair {
    fn new(net: &Net, settings: &str) -> Self {
        let (mut sender, mut receiver) = (Node::new(settings), Node::new(settings));
        let address = receiver.listen(net.address()).unwrap().address().to_string();
        let sending = sender.connect(&address).unwrap();
        let receiving = receiver.admit();
        sender.established(sending);
        // Leaves the connection with no chores, as a busy one is.
        receiver.turn();
        Self { sender, sending, receiver, receiving }
    }

    fn send(&mut self, numbers: std::ops::Range<u8>) {
        numbers.for_each(|n| self.sender.send(self.sending, &[n; 32]).unwrap());
        self.sender.flush();
    }

    /// Polls once, and gives the messages' numbers.
    fn poll(&mut self, mut each: impl FnMut(&mut Endpoint, Message<'_>)) -> Vec<u8> {
        let mut numbers = Vec::new();
        let _ = catch_unwind(AssertUnwindSafe(|| {
            self.receiver.poll(|endpoint, event| match event {
                Event::Message(message) => {
                    numbers.push(message[0]);
                    each(endpoint, message);
                }
                Event::Closed { reason: CloseReason::Aborted, .. } => numbers.push(u8::MAX),
                _ => {}
            })
        }));
        numbers
    }
}

fn a_pause_or_an_abort_takes_effect_in_the_middle_of_a_burst(net: &Net) {
    let mut pair = Pair::new(net, "");
    let pause_at = |last| {
        move |endpoint: &mut Endpoint, message: Message<'_>| {
            if message[0] == last {
                endpoint.pause(message.conn());
            }
        }
    };
    for (first, last) in [(0, 0), (20, 21), (40, 55)] {
        pair.send(first..first + 20);
        assert_eq!(pair.poll(pause_at(last)), Vec::from_iter(first..=last));
        assert!(pair.poll(|_, _| {}).is_empty());
        pair.receiver.resume(pair.receiving);
        assert_eq!(pair.poll(|_, _| {}), Vec::from_iter(last + 1..first + 20));
    }
    pair.send(0..20);
    let numbers = pair.poll(|endpoint, message| {
        if message[0] == 3 {
            endpoint.abort(message.conn());
        }
    });
    assert_eq!(numbers, [0, 1, 2, 3, u8::MAX]);
}

fn a_panic_in_the_middle_of_a_burst_repeats_and_loses_nothing(net: &Net) {
    let mut pair = Pair::new(net, "");
    pair.send(0..20);
    let numbers = pair.poll(|_, message| {
        if message[0] == 14 {
            resume_unwind(Box::new(()));
        }
    });
    assert_eq!(numbers, Vec::from_iter(0..15));
    assert_eq!(pair.poll(|_, _| {}), Vec::from_iter(15..20));
}

fn keeping_stops_a_burst_at_the_connections_share(net: &Net) {
    let (mut pair, mut kept) = (Pair::new(net, "connection.loan_bytes=4KiB"), Vec::new());
    pair.send(0..20);
    assert_eq!(pair.poll(|endpoint, message| kept.push(endpoint.keep(message))), [0, 1, 2, 3, 4]);
    assert!(pair.poll(|_, _| {}).is_empty());
    kept.clear();
    assert_eq!(pair.poll(|_, _| {}), Vec::from_iter(5..20));
}

fn old_contents_of_the_ring_never_pass_for_a_frame(net: &Net) {
    const RING: u64 = 8192;
    for burst in [1, 40] {
        let mut pair = Pair::new(net, "connection.ring=8KiB");
        // Each word of the first body is the one that an empty message there will have a lap later.
        let forged = (1..256).flat_map(|word| (RING + 8 * word + 1).to_le_bytes());
        pair.sender.send(pair.sending, &Vec::from_iter(forged)).unwrap();
        assert_eq!(pair.poll(|_, _| {}).len(), 1);
        for _ in 0..400 / burst as usize {
            for n in 0..burst {
                pair.sender.send(pair.sending, &[n; 32]).unwrap();
                let mut lengths = Vec::new();
                pair.receiver.poll(|_, event| {
                    let Event::Message(message) = event else { return };
                    lengths.push(message.len());
                });
                assert_eq!(lengths, [32]);
            }
            pair.sender.flush();
        }
    }
}

/// A reader rests within a poll, never across polls, which some programs make only once a frame.
fn a_lone_message_is_there_at_the_next_poll_after_a_stream(net: &Net) {
    let mut pair = Pair::new(net, "");
    for _ in 0..10 {
        pair.send(0..60);
        assert_eq!(pair.poll(|_, _| {}).len(), 60);
        pair.send(7..8);
        assert_eq!(pair.poll(|_, _| {}), [7]);
    }
}

fn by_default_only_an_endpoints_first_rings_are_large(net: &Net) {
    let (server, mut client) = (net.server("", Node::echo), Node::new(""));
    client.endpoint = Endpoint::new(&sidelane::Config::default()).unwrap();
    let conns = [(); 9].map(|()| client.dial(&server.address));
    server.freeze();
    let room = conns.map(|conn| client.fill(conn, |_| vec![0; KIB - 8]));
    assert_eq!(
        room.map(usize::next_power_of_two),
        [2048, 2048, 2048, 2048, 2048, 2048, 2048, 2048, 64]
    );
}
