//! The runtime, checked against the kernel's own records where it has any.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use sidelane::polling::allowed_cores;
use sidelane::{
    Clock, CloseReason, ConnectOptions, Context, Error, Event, Handler, Hello, ListenOptions,
    Pages, Runtime, Spread,
};

use crate::harness::*;

tests! {
    ALL: a_quiet_sleeping_worker_uses_under_one_percent_and_wakes,
        a_panic_reaches_the_owner_and_the_peer,
        the_descriptor_works_in_the_callers_own_loop;
    ALL_AND_AUTO: requests_are_spread_in_turn_by_load_or_by_choice, a_runtime_drains_and_stops;
    SHM: workers_sit_on_the_configured_cores,
        a_burst_after_a_volley_is_answered_whole,
        mail_timers_and_descriptors_wake_a_sleeping_worker,
        row_17_a_wrong_core_is_an_error_and_a_shared_one_a_warning;
    GUEST_SHM: the_pool_is_on_hugepages_and_on_its_node;
}

/// Echoes, tells each client its worker's index, and hands off to the worker that a hello names.
pub struct Echo;

impl Handler for Echo {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        let worker = cx.worker();
        match event {
            Event::Request(request) => {
                match request.peer().data.first().map(|wanted| usize::from(*wanted)) {
                    Some(wanted) if wanted != worker => drop(cx.hand_off(request, wanted)),
                    _ => drop(cx.accept_with(request, &Hello::new().data(&[worker as u8]))),
                }
            }
            Event::Message(message) if &message[..] == b"panic" => {
                std::panic::resume_unwind(Box::new("asked to"))
            }
            Event::Message(message) => cx.send(message.conn(), &message).unwrap(),
            _ => {}
        }
    }
}

fn start(settings: &str) -> Runtime {
    Runtime::start(&config(settings), |_| Echo).unwrap()
}

pub fn thread_named(name: &str) -> PathBuf {
    let mut threads = fs::read_dir("/proc/self/task").unwrap().map(|thread| thread.unwrap().path());
    threads
        .find(|thread| {
            fs::read_to_string(thread.join("comm")).is_ok_and(|comm| comm.trim() == name)
        })
        .unwrap()
}

pub fn field(path: PathBuf, name: &str) -> String {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap()
        .trim()
        .to_owned()
}

pub fn cores_of(thread: PathBuf) -> Vec<usize> {
    sidelane::polling::parse_core_list(&field(thread.join("status"), "Cpus_allowed_list:")).unwrap()
}

fn workers_sit_on_the_configured_cores(net: &Net) {
    let (allowed, before) = (allowed_cores(), cores_of("/proc/thread-self".into()));
    let (first, last) = (allowed[0], allowed[allowed.len() - 1]);
    let runtime = start(&format!(
        "workers.cores={last} workers.named.feed.core={first} workers.named.feed.idle=spin"
    ));
    for (worker, (name, core)) in
        runtime.workers().iter().zip([("sidelane-0", last), ("feed", first)])
    {
        assert_eq!(
            (&worker.name[..], worker.core, cores_of(thread_named(name))),
            (name, Some(core), vec![core])
        );
        let stat = fs::read_to_string(thread_named(name).join("stat")).unwrap();
        assert_eq!(
            stat.split_whitespace().nth(38),
            Some(&core.to_string()[..]),
            "the core that it last ran on"
        );
    }
    runtime.shutdown().unwrap();

    let runtime = start("workers.count=1");
    runtime.listen(net.address()).unwrap();
    let picked = runtime.workers()[0].core.unwrap();
    assert_eq!(cores_of(thread_named("sidelane-0")), [picked]);
    assert!(allowed.len() == 1 || !cores_of(thread_named("sidelane-ctl")).contains(&picked));
    assert_eq!(cores_of("/proc/thread-self".into()), before, "the caller's affinity is its own");
}

fn the_pool_is_on_hugepages_and_on_its_node(_: &Net) {
    let runtime = start("pool.size=16MiB pool.hugepages=require pool.numa=require");
    let pool = runtime.workers()[0].pool;
    assert_eq!((pool.pages, pool.numa_node), (Pages::Huge2MiB, Some(0)));
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
    let record = maps.lines().find(|line| line.contains("sidelane-pool")).unwrap();
    for word in ["prefer:0", "huge", "N0=8", "kernelpagesize_kB=2048"] {
        assert!(record.split(' ').any(|found| found == word), "{word} is not in {record}");
    }
}

fn a_quiet_sleeping_worker_uses_under_one_percent_and_wakes(net: &Net) {
    for idle in ["sleep", "adaptive"] {
        let runtime = start(&format!("workers.idle={idle}"));
        let mut client = Process::client(
            runtime.listen(net.address()).unwrap().address().as_ref(),
            "",
            |client| {
                let conn = client.dial(&client.address.clone());
                for _ in 0..2 {
                    client.round_trip(conn, b"wake up");
                    say("answered");
                    hear();
                }
            },
        );
        client.hear();
        let schedstat = thread_named("sidelane-0").join("schedstat");
        let on_cpu = || {
            Duration::from_nanos(
                fs::read_to_string(&schedstat).unwrap().split(' ').next().unwrap().parse().unwrap(),
            )
        };
        // The host's other work is charged to an emulated CPU too, so one quiet spell is enough.
        eventually("a quiet spell", || {
            let (before, quiet) = (on_cpu(), Duration::from_secs(2));
            std::thread::sleep(quiet);
            let percent = 100.0 * (on_cpu() - before).div_duration_f64(quiet);
            eprint!("({idle}: {percent:.3}%) ");
            // An adaptive worker also spins for a moment after each RDMA heartbeat.
            percent < if idle == "sleep" { 1.0 } else { 10.0 }
        });
        client.say("again");
        assert_eq!(client.hear(), "answered");
    }
}

fn requests_are_spread_in_turn_by_load_or_by_choice(net: &Net) {
    let runtime = start("workers.count=3 workers.pinning=off");
    let listen =
        |spread| runtime.listen_with(net.address(), &ListenOptions::new().spread(spread)).unwrap();
    let (in_turn, by_load, mut client) =
        (listen(Spread::RoundRobin), listen(Spread::LeastLoaded), Node::new(""));
    let mut reach = |listener: &sidelane::Listener, wanted: &[u8]| {
        let conn = client
            .connect_with(
                listener.address(),
                &ConnectOptions::new().hello(Hello::new().data(wanted)),
            )
            .unwrap();
        client.round_trip(conn, &payload(5000, 0));
        client.peer(conn).unwrap().data[0]
    };
    assert_eq!([(); 4].map(|()| reach(&in_turn, &[])), [0, 1, 2, 0]);
    assert_eq!([2, 2, 0, 0].map(|wanted| reach(&in_turn, &[wanted])), [2, 2, 0, 0]);
    assert_eq!([(); 2].map(|()| reach(&by_load, &[])), [1, 1]);
}

fn a_burst_after_a_volley_is_answered_whole(net: &Net) {
    for idle in ["spin", "sleep"] {
        let runtime = start(&format!("workers.idle={idle} workers.pinning=off"));
        let listener = runtime.listen(net.address()).unwrap();
        let mut client = Node::new("");
        let conn = client.dial(listener.address().as_ref());
        for burst in 1..12 {
            (0..4).for_each(|n| client.round_trip(conn, &payload(32, n)));
            (0..burst).for_each(|n| client.post(conn, &payload(32, n)));
            (0..burst).for_each(|n| assert_eq!(client.receive(), payload(32, n)));
        }
    }
}

fn a_panic_reaches_the_owner_and_the_peer(net: &Net) {
    let (runtime, mut client) = (start("workers.count=2 workers.pinning=off"), Node::new(""));
    let conn = client.dial(runtime.listen(net.address()).unwrap().address().as_ref());
    client.post(conn, b"panic");
    assert_eq!(
        runtime.join(),
        Err(Error::Panicked { worker: "sidelane-0".into(), message: "asked to".into() })
    );
    assert!(matches!(client.closed(conn), CloseReason::PeerLost(_)));
}

fn a_runtime_drains_and_stops(net: &Net) {
    let runtime = start("workers.count=2 workers.pinning=off");
    let mut client =
        Process::client(runtime.listen(net.address()).unwrap().address().as_ref(), "", |client| {
            let conn = client.dial(&client.address.clone());
            client.round_trip(conn, b"before");
            say("connected");
            wait_for!(client, Seen::Draining(_) => ());
            client.round_trip(conn, b"while it drains");
        });
    client.hear();
    runtime.drain(DEADLINE).unwrap();
    client.finish();
}

fn the_descriptor_works_in_the_callers_own_loop(net: &Net) {
    use rustix::event::{PollFd, PollFlags, poll};
    let is_readable = |node: &Node, timeout: Duration| {
        poll(&mut [PollFd::new(&node.endpoint, PollFlags::IN)], Some(&timeout.try_into().unwrap()))
            .unwrap()
            == 1
    };
    let (mut client, conn, _server) = net.pair("", Node::echo);
    for _ in 0..50 {
        client.send(conn, b"ping").unwrap();
        while client.seen.pop_front().is_none() {
            assert!(!client.prepare_sleep() || is_readable(&client, DEADLINE));
            client.turn();
        }
    }
    eventually("it goes quiet", || {
        client.turn() == 0 && client.prepare_sleep() && !is_readable(&client, Duration::ZERO)
    });
    let waker = client.waker();
    std::thread::spawn(move || waker.wake()).join().unwrap();
    assert!(is_readable(&client, Duration::ZERO));
    client.turn();
    assert!(!client.prepare_sleep(), "a poll in between must not use the wake up");
}

fn mail_timers_and_descriptors_wake_a_sleeping_worker(_: &Net) {
    struct Diarist {
        log: mpsc::Sender<String>,
        socket: Rc<UnixStream>,
    }
    impl Handler<u64> for Diarist {
        fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
            cx.watch(&*self.socket)
        }
        fn event(&mut self, _: &mut Context<'_>, _: Event<'_>) {}
        fn turn(&mut self, _: &mut Context<'_>) -> usize {
            (&*self.socket)
                .read(&mut [0; 9])
                .inspect(|len| self.log.send(format!("read {len}")).unwrap())
                .unwrap_or(0)
        }
        fn timer(&mut self, _: &mut Context<'_>, token: u64) {
            self.log.send(format!("timer {token}")).unwrap();
        }
        fn mail(&mut self, cx: &mut Context<'_>, millis: u64) {
            let cancelled = cx.set_timer(Duration::ZERO, 0);
            assert!(cx.cancel_timer(cancelled));
            cx.set_timer(Duration::from_millis(millis), millis);
            self.log.send("mail".into()).unwrap();
        }
        fn stop(&mut self, _: &mut Context<'_>) {
            self.log.send("stop".into()).unwrap();
        }
    }
    for (clock, millis) in [(Clock::system(), 20), (Clock::manual(), 3_600_000)] {
        let ((log, lines), (mut ours, theirs)) = (mpsc::channel(), UnixStream::pair().unwrap());
        theirs.set_nonblocking(true).unwrap();
        let build =
            move |_: &_| Diarist { log: log.clone(), socket: Rc::new(theirs.try_clone().unwrap()) };
        let runtime = Runtime::start_with_clock(&config(""), clock.clone(), build).unwrap();
        let (next, mailbox) =
            (|| lines.recv_timeout(DEADLINE).unwrap(), runtime.mailbox(0).unwrap());
        mailbox.send(millis).unwrap();
        assert_eq!(next(), "mail");
        clock.advance(Duration::from_millis(millis));
        assert_eq!(next(), format!("timer {millis}"));
        ours.write_all(b"abc").unwrap();
        assert_eq!(next(), "read 3");
        runtime.shutdown().unwrap();
        assert!(next() == "stop" && mailbox.send(1).is_err());
    }
}

fn row_17_a_wrong_core_is_an_error_and_a_shared_one_a_warning(net: &Net) {
    let core = allowed_cores()[0];
    let confined =
        Process::wrapped(&["taskset", "-c", &core.to_string()], "client", "", "", |_| {
            let core = allowed_cores()[0];
            let error_of = |settings: &str| {
                Runtime::start(&config(settings), |_| Echo).unwrap_err().to_string()
            };
            let error = error_of(&format!("workers.cores={}", core + 1));
            assert!(
                error.starts_with("workers.cores")
                    && error.ends_with(&format!("choose from {core}")),
                "{error}"
            );
            assert!(error_of("workers.count=2").contains("may use only 1"));
            let lenient = start("workers.count=2 workers.pinning=prefer");
            assert!(
                lenient.workers()[1].warnings.iter().any(|warning| warning.contains("not pinned"))
            );
        });
    confined.finish();

    let (runtime, mut client) =
        (start(&format!("workers.cores={core},{core} workers.idle=spin")), Node::new(""));
    assert!(runtime.workers().iter().all(|worker| worker.warnings[0].contains("its own core")));
    let listener = runtime.listen(net.address()).unwrap();
    for conn in [(); 2].map(|()| client.dial(listener.address().as_ref())) {
        (0..200).for_each(|_| client.round_trip(conn, b"progress"));
    }
}
