//! Checksummed traffic between processes that are killed, stopped and restarted at random.
//!
//! Each process listens, and connects to all the others. Both ends of a connection check every
//! message against its number, and report their counts when it closes. Every few faults all come to
//! rest, and each must get back to the memory and descriptors that it began with. The first process
//! is never killed, so that slow leaks add up.

use std::collections::{HashMap, VecDeque};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use sidelane::{
    CloseReason, ConnId, ConnectOptions, Hello, KeptMessage, Outcome, RemoteWindow, Rights, Window,
};

use crate::harness::*;

tests! {
    BOTH: nothing_is_lost_under_random_faults;
}

const PROCESSES: usize = 4;
const SETTINGS: &str = "pool.size=24MiB connection.loan_bytes=1MiB timeouts.connect=20s";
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

/// The test reads reports only now and then, and a member that blocked on one would look hung.
fn report(line: impl ToString) {
    static LINES: LazyLock<mpsc::Sender<String>> = LazyLock::new(|| {
        let (sender, lines) = mpsc::channel::<String>();
        std::thread::spawn(move || lines.into_iter().for_each(say));
        sender
    });
    LINES.send(line.to_string()).unwrap();
}

#[derive(Default)]
struct Flow {
    salt: u64,
    /// Where it leads, if this side made it.
    target: Option<String>,
    window: Option<RemoteWindow>,
    is_open: bool,
    is_full: bool,
    sent: u64,
    received: u64,
}

struct Member<'a> {
    node: &'a mut Node,
    flows: HashMap<ConnId, Flow>,
    kept: VecDeque<(KeptMessage, u64, u64)>,
    table: Window,
    random: fastrand::Rng,
    is_resting: bool,
}

impl Member<'_> {
    fn dial(&mut self, target: String) {
        let salt = self.random.u64(..);
        let hello = Hello::new().data(&salt.to_le_bytes()).window(&self.table);
        let conn = self
            .node
            .connect_with(&target, &ConnectOptions::new().hello(hello).wait_for_listener(DEADLINE))
            .unwrap();
        self.flows.insert(conn, Flow { salt, target: Some(target), ..Flow::default() });
    }

    /// A kept message is checked when it is let go, so a reuse of its memory shows too.
    fn check_kept(&mut self, leave: usize) {
        while self.kept.len() > leave {
            let (kept, salt, n) = self.kept.pop_front().unwrap();
            if kept[..] != message(salt, n) {
                report("corrupt");
            }
        }
    }

    fn on_event(&mut self, seen: Seen) {
        match seen {
            Seen::Request(request) => {
                let salt = u64::from_le_bytes(request.peer().data[..].try_into().unwrap());
                self.flows
                    .insert(self.node.accept(request).unwrap(), Flow { salt, ..Flow::default() });
            }
            Seen::Connected(conn, window) => {
                let flow = self.flows.get_mut(&conn).unwrap();
                (flow.is_open, flow.window) = (true, window);
            }
            Seen::Writable(conn) => self.flows.get_mut(&conn).unwrap().is_full = false,
            Seen::Kept(kept) => {
                let flow = self.flows.get_mut(&kept.conn()).unwrap();
                if kept.header() != flow.received.to_le_bytes() {
                    report("misordered");
                }
                self.kept.push_back((kept, flow.salt, flow.received));
                flow.received += 1;
            }
            Seen::Done(offset, Ok(Outcome::Read(buf)))
                if buf[..] != payload(TABLE, 0)[offset as usize..] =>
            {
                report("corrupt")
            }
            Seen::Closed(conn, reason, _) => {
                let Flow { salt, target, sent, received, is_open, .. } =
                    self.flows.remove(&conn).unwrap();
                match reason {
                    CloseReason::Local | CloseReason::PeerClosed if is_open => {
                        report(format!("graceful {salt} {sent} {received}"))
                    }
                    CloseReason::Local | CloseReason::PeerLost(_) => {
                        report(format!("broken {received}"))
                    }
                    other => report(format!("hang {other}")),
                }
                target
                    .filter(|_| !self.is_resting)
                    .into_iter()
                    .for_each(|target| self.dial(target));
            }
            _ => {}
        }
    }

    /// Says whether it did anything.
    fn turn(&mut self) -> bool {
        let mut is_busy = self.node.turn() > 0 || !self.kept.is_empty();
        while let Some(seen) = self.node.seen.pop_front() {
            self.on_event(seen);
        }
        self.check_kept(self.kept.len() / 2);
        for (conn, flow) in self.flows.iter_mut().filter(|(_, flow)| flow.is_open && !flow.is_full)
        {
            for _ in 0..self.random.u32(1..20) {
                flow.is_full = self
                    .node
                    .send_with_header(
                        *conn,
                        &flow.sent.to_le_bytes(),
                        &message(flow.salt, flow.sent),
                    )
                    .is_err();
                flow.sent += u64::from(!flow.is_full);
            }
            match (self.random.u32(..500), &flow.window, self.random.usize(..TABLE)) {
                (0, ..) => self.node.close(*conn),
                (1..10, Some(window), offset) => {
                    _ = self
                        .node
                        .alloc(TABLE - offset)
                        .map(|buf| self.node.read(window, offset, buf, offset as u64))
                }
                _ => {}
            }
            is_busy = true;
        }
        is_busy
    }

    /// The pool's free bytes, the descriptors, and the mappings.
    fn holdings(&mut self) -> (usize, (usize, usize)) {
        (self.node.pool_free(), resources(std::process::id()))
    }
}

fn take_part(node: &mut Node) {
    let (seed, (sender, orders), waker) = (hear().parse().unwrap(), mpsc::channel(), node.waker());
    std::thread::spawn(move || {
        while sender.send(hear()).is_ok() {
            waker.wake_by_ref()
        }
    });
    let table = Window::new(TABLE, Rights::READ).unwrap();
    table.write(0, &payload(TABLE, 0)).unwrap();
    node.keeps = true;
    let random = fastrand::Rng::with_seed(seed);
    let mut member = Member {
        node,
        flows: HashMap::new(),
        kept: VecDeque::new(),
        table,
        random,
        is_resting: false,
    };
    let (free, (descriptors, mappings)) = member.holdings();
    // A card's completion channel is opened by the first connection, and stays.
    let descriptors = descriptors + usize::from(member.node.address.starts_with("rdma"));
    loop {
        let is_busy = member.turn();
        match orders.try_recv().as_deref() {
            Ok("rest") => {
                member.is_resting = true;
                member
                    .flows
                    .iter()
                    .filter(|(_, flow)| flow.target.is_some())
                    .for_each(|(conn, _)| member.node.close(*conn));
            }
            Ok("audit") => {
                let (start, mut is_tidy) = (Instant::now(), false);
                while !is_tidy && start.elapsed() < DEADLINE * 5 / 6 {
                    if !member.turn() {
                        member.node.wait(Some(Duration::from_millis(5)));
                    }
                    is_tidy = member.flows.is_empty()
                        && matches!(member.holdings(), (now, (open, mapped)) if now == free && open <= descriptors && mapped == mappings);
                }
                report(match (is_tidy, member.flows.len()) {
                    (true, _) => "audited".to_owned(),
                    (false, 0) => format!(
                        "leak {:?}, from {:?}\naudited",
                        member.holdings(),
                        (free, descriptors, mappings)
                    ),
                    (false, open) => format!("hang of {open} connections\naudited"),
                });
            }
            Ok(target) => (member.is_resting = false, member.dial(target.to_owned())).1,
            Err(_) if is_busy => {}
            Err(_) => member.node.wait(None),
        }
    }
}

#[derive(Debug, Default)]
struct Tally {
    messages: u64,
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
                random.u64(..if net.is_shm() { 400 } else { 2000 }),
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
    assert!(tally.messages > 0 && tally.graceful_closes_compared > 0);
    assert_eq!(
        [tally.lost, tally.misordered_or_repeated, tally.corrupt, tally.hangs, tally.leaks],
        [0; 5]
    );
}
