//! Connections that a spinning endpoint has stopped looking at. One thread drives both sides, so the
//! polls that a message takes can be counted.

use std::collections::BTreeSet;

use sidelane::ConnId;

use crate::harness::*;

tests! {
    SHM: a_message_on_a_cold_connection_is_found_by_its_knock,
        messages_are_found_however_they_fall_among_the_spells;
}

/// After so many quiet turns, a connection is cold.
const COOLING: usize = 4096;
const SPINS: &str = "workers.idle=spin pool.size=4MiB";

fn fan(net: &Net, count: usize, settings: &str) -> (Node, Vec<ConnId>, Node) {
    let (mut sender, mut receiver) = (Node::new(SPINS), Node::new(&format!("{SPINS} {settings}")));
    let address = receiver.listen(net.address()).unwrap().address().to_string();
    let connect = |_| {
        let conn = sender.connect(&address).unwrap();
        receiver.admit();
        sender.established(conn);
        conn
    };
    let conns = (0..count).map(connect).collect();
    (sender, conns, receiver)
}

/// Sends on each, and gives the polls after which all had arrived.
fn polls_for(sender: &mut Node, conns: &[ConnId], receiver: &mut Node) -> usize {
    let mut missing = BTreeSet::from_iter((0..conns.len()).map(|n| n.to_le_bytes().to_vec()));
    conns.iter().zip(0usize..).for_each(|(conn, n)| sender.send(*conn, &n.to_le_bytes()).unwrap());
    sender.flush();
    let found_all = |_: &usize| {
        receiver.turn();
        for seen in receiver.seen.drain(..) {
            assert!(matches!(seen, Seen::Message(_, _, body) if missing.remove(&body)));
        }
        missing.is_empty()
    };
    (1..1_000_000).find(found_all).unwrap()
}

fn a_message_on_a_cold_connection_is_found_by_its_knock(net: &Net) {
    // A receiver that does not trust its peers takes no knocks, and sweeps 32 in a poll once it is quiet.
    for (settings, most, most_for_five) in [("", 2, 2), ("shm.copy_received=true", 70, 5 * 70)] {
        let (mut sender, conns, mut receiver) = fan(net, 150, settings);
        for place in [0, 149, 70, 70, 71] {
            (0..COOLING).for_each(|_| _ = receiver.turn());
            assert!(polls_for(&mut sender, &conns[place..=place], &mut receiver) <= most);
        }
        (0..COOLING).for_each(|_| _ = receiver.turn());
        let scattered = Vec::from_iter(conns.iter().copied().step_by(30));
        assert!(polls_for(&mut sender, &scattered, &mut receiver) <= most_for_five);
    }
}

fn messages_are_found_however_they_fall_among_the_spells(net: &Net) {
    let ((mut sender, conns, mut receiver), mut random) = (fan(net, 24, ""), random());
    for _ in 0..300 {
        (0..random.usize(..COOLING)).for_each(|_| _ = receiver.turn());
        if random.u8(..8) == 0 {
            _ = receiver.prepare_sleep();
        }
        let first = random.usize(..20);
        let some = &conns[first..first + random.usize(1..4)];
        // The look that is kept for spoilt knocks would take 64 polls for each connection.
        assert!(polls_for(&mut sender, some, &mut receiver) <= 3 * (64 + 2));
    }
}
