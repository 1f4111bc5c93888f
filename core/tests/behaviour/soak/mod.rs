//! Checksummed messages, calls and topics between processes that are killed, stopped and restarted at random.
//!
//! Each process listens, and connects to all the others. Both ends of a connection check every
//! message against its number, and report their counts when it closes. Every few faults all come to
//! rest, and each must get back to the memory and descriptors that it began with. The first process
//! is never killed, so that slow leaks add up.

mod member;
mod visitor;

use std::collections::HashMap;
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use member::take_part;
use sidelane::{CallError, Cause, KeptMessage};

use crate::harness::*;

tests! {
    ALL: nothing_is_lost_under_random_faults;
}

const PROCESSES: usize = 4;
const SETTINGS: &str = "pool.size=24MiB connection.loan_bytes=1MiB timeouts.connect=20s";
const TOPIC: &str = "soak";
const TABLE: usize = 64 * KIB;

/// What a connection's `n`th message holds, each way.
fn message(salt: u64, n: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(salt.wrapping_add(n));
    let longest = match random.u32(..2000) {
        0 => 2 * MIB,
        1..200 => 20 * KIB,
        _ => 300,
    };
    payload(random.usize(..=longest), random.usize(..))
}

/// Each call is echoed. Its timeout is far longer than any process is stopped for.
fn check_response(salt: u64, result: Result<KeptMessage, CallError>) {
    match result {
        Ok(response) => report(if *response == message(salt, 0) { "call" } else { "corrupt" }),
        Err(CallError::OutcomeUnknown(Cause::TimedOut) | CallError::NeverSent(Cause::TimedOut)) => {
            report("hang of a call")
        }
        Err(_) => {}
    }
}

/// The test reads reports only now and then, and a member that blocked on one would look hung.
fn report(line: impl ToString) {
    static LINES: LazyLock<mpsc::Sender<String>> = LazyLock::new(|| {
        let (sender, lines) = mpsc::channel::<String>();
        std::thread::spawn(move || lines.into_iter().for_each(say));
        sender
    });
    LINES.send(line.to_string()).unwrap();
}

#[derive(Debug, Default)]
struct Tally {
    messages: u64,
    calls: u64,
    updates: u64,
    kills: u64,
    stops: u64,
    broken_connections: u64,
    graceful_closes_compared: u64,
    audits: u64,
    lost: u64,
    misordered_or_repeated: u64,
    corrupt: u64,
    hangs: u64,
    leaks: u64,
}

#[derive(Default)]
struct Ledger {
    tally: Tally,
    /// What one end of each gracefully closed connection sent and received, until the other reports.
    halves: HashMap<u64, (u64, u64)>,
}

impl Ledger {
    /// Reads a member's reports up to the end of its audit or of its life.
    fn read(&mut self, member: &mut Process) {
        let tally = &mut self.tally;
        while let Some(line) = member.try_hear().filter(|line| line != "audited") {
            let (word, rest) = line.split_once(' ').unwrap_or((&line, ""));
            match (word, &rest.split(' ').flat_map(str::parse).collect::<Vec<u64>>()[..]) {
                ("graceful", &[salt, sent, received]) => {
                    tally.messages += received;
                    if let Some((their_sent, their_received)) =
                        self.halves.insert(salt, (sent, received))
                    {
                        tally.graceful_closes_compared += 1;
                        tally.lost += their_sent.abs_diff(received) + sent.abs_diff(their_received);
                    }
                }
                ("broken", [received]) => {
                    (tally.messages, tally.broken_connections) =
                        (tally.messages + received, tally.broken_connections + 1)
                }
                ("call", _) => tally.calls += 1,
                ("update", _) => tally.updates += 1,
                ("misordered", _) => tally.misordered_or_repeated += 1,
                ("corrupt", _) => tally.corrupt += 1,
                ("leak", _) => tally.leaks += (eprintln!("{line}"), 1).1,
                _ => tally.hangs += (eprintln!("{line}"), 1).1,
            }
        }
    }
}

fn nothing_is_lost_under_random_faults(net: &Net) {
    let length =
        sidelane::parse_duration(&std::env::var("SIDELANE_TEST_SOAK").unwrap_or("3s".into()))
            .unwrap();
    let (mut random, mut ledger, start) = (random(), Ledger::default(), Instant::now());
    // All are listened at together, so that no two get one port.
    let addresses: Vec<_> = {
        let mut node = Node::new("");
        (0..PROCESSES).map(|_| node.listen(net.address()).unwrap().address().to_string()).collect()
    };
    let begin = |index: usize, seed: u64| {
        let mut member = Process::server(&addresses[index], SETTINGS, take_part);
        member.say(seed);
        member
    };
    let set_going = |member: &mut Process| {
        let own = member.address.clone();
        addresses.iter().filter(|address| **address != own).for_each(|address| member.say(address));
    };
    let mut members: Vec<_> = (0..PROCESSES).map(|index| begin(index, random.u64(..))).collect();
    while start.elapsed() < length || ledger.tally.kills == 0 || ledger.tally.stops == 0 {
        members.iter_mut().for_each(set_going);
        for _ in 0..random.u32(1..10) {
            std::thread::sleep(Duration::from_millis(
                random.u64(..if net.is_rdma() { 2000 } else { 400 }),
            ));
            let index = random.usize(..PROCESSES);
            if index > 0 && random.bool() {
                members[index].kill();
                ledger.read(&mut members[index]);
                members[index] = begin(index, random.u64(..));
                set_going(&mut members[index]);
                ledger.tally.kills += 1;
            } else {
                members[index].freeze();
                std::thread::sleep(Duration::from_millis(random.u64(..500)));
                members[index].thaw();
                ledger.tally.stops += 1;
            }
        }
        // A member can be called on by one that has yet to rest, so the second audit is the last word.
        for order in ["rest\naudit", "audit"] {
            members.iter_mut().for_each(|member| member.say(order));
            members.iter_mut().for_each(|member| ledger.read(member));
        }
        ledger.halves.clear();
        ledger.tally.audits += 1;
    }
    members.iter_mut().for_each(Process::kill);
    let tally = ledger.tally;
    eprintln!("after {:.0?}: {tally:?}", start.elapsed());
    assert!(
        [tally.messages, tally.calls, tally.updates, tally.graceful_closes_compared]
            .iter()
            .all(|count| *count > 0)
    );
    assert_eq!(
        [tally.lost, tally.misordered_or_repeated, tally.corrupt, tally.hangs, tally.leaks],
        [0; 5]
    );
}
