//! What the data path may not do: allocate, or make a system call but those on a TCP socket.
//!
//! A seccomp filter on the worker's own thread ends the process at the first forbidden call, so the
//! kernel is the witness.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Wake, Waker};
use std::time::Duration;

use sidelane::handle::{Blocking, Handle};
use sidelane::{
    ConnId, Context, Event, Handler, Hello, Outcome, RemoteWindow, Rights, Runtime, Window,
};

use crate::harness::*;

tests! {
    ALL_BUT_TLS: a_million_messages_need_no_allocation_and_no_system_call,
        calls_through_a_spinning_handle_need_no_allocation,
        connections_come_and_go_with_no_blocking_call_on_the_worker;
    SHM: the_guards_catch_an_allocation_and_a_system_call;
}

const MESSAGES: usize = 1_000_000;
const WARM_UP: usize = 1000;
const SETTINGS: &str = "workers.idle=spin workers.pinning=off";

thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static USES_TCP: AtomicBool = AtomicBool::new(false);
static IS_OVER: AtomicBool = AtomicBool::new(false);

struct Counting;

// SAFETY: it hands everything to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(IS_GUARDED.get().into(), SeqCst);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATIONS.fetch_add(IS_GUARDED.get().into(), SeqCst);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// From now on this thread may only `write` to these descriptors and make these other calls. Any
/// other kills the process with `SIGSYS`.
fn forbid_calls(descriptors: &[u32], calls: &[libc::c_long]) {
    let op = |code: u32, k: u32, jt: usize| libc::sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: 0,
        k,
    };
    let load = |offset| op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0);
    let skip_if = |value: u32, count: usize| op(libc::BPF_JMP | libc::BPF_JEQ, value, count);
    let (kill, allow) = (
        op(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    );
    let one_of = |values: Vec<u32>, beyond: usize| {
        let count = values.len();
        values
            .into_iter()
            .enumerate()
            .map(move |(at, value)| skip_if(value, count - at - 1 + beyond))
    };
    let mut program = vec![load(0)];
    program.extend(one_of(calls.iter().map(|call| *call as u32).collect(), descriptors.len() + 4));
    program.extend([skip_if(libc::SYS_write as u32, 1), kill, load(16)]);
    program.extend(one_of(descriptors.to_vec(), 1));
    program.extend([kill, allow]);
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.leak().as_mut_ptr() };
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is valid, and is read during the call only.
    let status =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(status, 0);
}

fn descriptors_of(kind: &str) -> Vec<u32> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap);
    let matching = entries.filter(|entry| {
        std::fs::read_link(entry.path()).is_ok_and(|link| link.to_string_lossy().contains(kind))
    });
    matching.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect()
}

/// The calls on its sockets that a worker makes, if it is meant to use TCP. None of them waits.
fn socket_calls() -> &'static [libc::c_long] {
    use libc::*;
    let all = &[
        SYS_sendto,
        SYS_sendmsg,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_epoll_pwait,
        SYS_epoll_ctl,
        SYS_getsockopt,
        SYS_shutdown,
        SYS_madvise,
    ];
    if USES_TCP.load(SeqCst) { all } else { &[] }
}

/// Soft-RoCE posts by a `write` to its device. Over shared memory no device is open.
fn guard_data_path() {
    forbid_calls(&descriptors_of("/dev/infiniband/uverbs"), socket_calls());
    IS_GUARDED.set(true);
}

/// Each side sends a million messages, large ones among them, and keeps some of what it receives.
/// The client adds one-sided operations.
#[derive(Default)]
struct Talker {
    connect_to: Option<String>,
    conn: Option<ConnId>,
    window: Option<RemoteWindow>,
    sent: usize,
    received: usize,
    kept: Option<sidelane::KeptMessage>,
}

impl Handler for Talker {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        self.connect_to.iter().try_for_each(|address| cx.connect(address).map(drop))
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => {
                _ = cx.accept_with(
                    request,
                    &Hello::new().window(&Window::new(64, Rights::ALL).unwrap()),
                )
            }
            Event::Connected { conn, window, .. } => {
                (self.conn, self.window) = (Some(conn), window)
            }
            Event::Message(message) => {
                assert_eq!(message[..8], self.received.to_le_bytes());
                self.received += 1;
                if self.received == WARM_UP {
                    guard_data_path();
                }
                if self.received % 2500 == 1 {
                    self.kept = Some(cx.keep(message));
                    if let (Some(window), Ok(buf)) = (&self.window, cx.alloc(64)) {
                        let _ = (cx.read(window, 0, buf, 0), cx.fetch_add(window, 0, 1, 0));
                    }
                }
                IS_OVER.store(self.received == WARM_UP + MESSAGES, SeqCst);
            }
            Event::Done { result, .. } => {
                if let (Outcome::Read(buf), Some(window)) = (result.unwrap(), &self.window) {
                    let _ = cx.write_notify(window, 0, buf, 0, 0);
                }
            }
            Event::Closed { .. } => panic!("closed early"),
            _ => {}
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let mut body = [0; 5000];
        while let (Some(conn), true) = (self.conn, self.sent < WARM_UP + MESSAGES) {
            body[..8].copy_from_slice(&self.sent.to_le_bytes());
            if cx
                .send(conn, &body[..if self.sent.is_multiple_of(5000) { 5000 } else { 32 }])
                .is_err()
            {
                break;
            }
            self.sent += 1;
        }
        0
    }
}

fn talk(address: &str, is_server: bool) {
    USES_TCP.store(address.starts_with("tcp:"), SeqCst);
    let connect_to = (!is_server).then(|| address.to_owned());
    let runtime = Runtime::start(&config(SETTINGS), move |_| Talker {
        connect_to: connect_to.clone(),
        ..Talker::default()
    })
    .unwrap();
    if is_server {
        say(runtime.listen(address).unwrap().address());
    }
    while !IS_OVER.load(SeqCst) {
        std::thread::sleep(Duration::from_millis(20));
    }
    say(format!("{} allocations", ALLOCATIONS.load(SeqCst)));
    hear();
}

fn a_million_messages_need_no_allocation_and_no_system_call(net: &Net) {
    let mut server = Process::client(&net.address(), "", |node| talk(&node.address, true));
    let mut client = Process::client(&server.hear(), "", |node| talk(&node.address, false));
    assert_eq!([client.hear(), server.hear()], ["0 allocations"; 2]);
    // Frozen first, so that neither sees the other go.
    [&client, &server].into_iter().for_each(Process::freeze);
}

/// Has the allocations counted on the thread that wakes it.
struct GuardWaker(AtomicBool);

impl Wake for GuardWaker {
    fn wake(self: Arc<Self>) {
        IS_GUARDED.set(true);
        self.0.store(true, SeqCst);
    }
}

fn calls_through_a_spinning_handle_need_no_allocation(net: &Net) {
    let server = net.server("", Node::echo);
    let mut client = Process::client(&server.address, "", |node| {
        let handle = Handle::spawn(&config(SETTINGS)).unwrap();
        let conn = handle.connect(&node.address).wait(DEADLINE).unwrap();
        let call = |n: usize| {
            let body = [n as u8; 32];
            assert_eq!(*conn.call(0, &body, DEADLINE).wait(DEADLINE).unwrap(), body);
        };
        (0..WARM_UP).for_each(call);
        // The worker is guarded as it wakes this call's future.
        let guard = Arc::new(GuardWaker(false.into()));
        let (waker, mut last) = (Waker::from(guard.clone()), Box::pin(conn.call(0, b"", DEADLINE)));
        assert!(last.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        eventually("the worker wakes it", || guard.0.load(SeqCst));
        last.wait(DEADLINE).unwrap();
        IS_GUARDED.set(true);
        (0..repeats(2000, 100_000)).for_each(call);
        let count = ALLOCATIONS.load(SeqCst);
        say(format!("{count} allocations"));
        hear();
    });
    assert_eq!(client.hear(), "0 allocations");
}

fn the_guards_catch_an_allocation_and_a_system_call(_: &Net) {
    let mut culprit = Process::client("", "", |_| {
        std::thread::spawn(|| {
            drop(std::hint::black_box(Box::new(0)));
            guard_data_path();
            drop(std::hint::black_box(Box::new(1)));
            while !IS_OVER.load(SeqCst) {
                std::hint::spin_loop();
            }
            std::thread::yield_now();
        });
        eventually("the allocation is counted", || ALLOCATIONS.load(SeqCst) == 2);
        say("counted");
        IS_OVER.store(true, SeqCst);
        hear();
    });
    assert_eq!(culprit.hear(), "counted");
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&culprit.wait()), Some(libc::SIGSYS));
}

/// Echoes, and from its first message on may make no call that waits for anything.
struct Unblocked(bool);

impl Handler for Unblocked {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        if matches!(event, Event::Message(_)) && !std::mem::replace(&mut self.0, true) {
            // Waking the control thread or a peer, the clock, and what malloc needs to grow its heap
            // or share an arena. A lock-free queue yields to a preempted writer.
            let calls = [
                libc::SYS_write,
                libc::SYS_clock_gettime,
                libc::SYS_mprotect,
                libc::SYS_futex,
                libc::SYS_sched_yield,
            ];
            forbid_calls(&[], &[&calls, socket_calls()].concat());
        }
        crate::workers::Echo.event(cx, event);
    }
}

fn connections_come_and_go_with_no_blocking_call_on_the_worker(net: &Net) {
    let mut server = Process::client(&net.address(), "", |node| {
        USES_TCP.store(node.address.starts_with("tcp:"), SeqCst);
        let runtime = Runtime::start(&config(SETTINGS), |_| Unblocked(false)).unwrap();
        say(runtime.listen(&node.address).unwrap().address());
        hear();
    });
    let (address, mut client) = (server.hear(), Node::new(""));
    let steady = client.dial(&address);
    client.round_trip(steady, b"the filter goes on");
    for round in 0..if net.is_rdma() { 60 } else { 300 } {
        let visitor = client.dial(&address);
        client.round_trip(visitor, &payload(5000, round));
        if round % 2 == 0 {
            client.close(visitor)
        } else {
            client.abort(visitor)
        }
        client.round_trip(steady, b"still served");
        client.closed(visitor);
    }
}
