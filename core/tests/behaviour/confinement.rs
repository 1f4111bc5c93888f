//! Hosts that restrict a process's threads: cpusets, seccomp and limits on their number.

use std::io::{Read, Write};
use std::time::Duration;

use rustix::process::{Resource, Uid, getuid};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use sidelane::handle::{Blocking, Handle};
use sidelane::stream::{Listener, Stream};
use sidelane::{Endpoint, Runtime};

use crate::harness::*;
use crate::memory_limits::{assert_names, doctors_errors, under_limit};
use crate::workers::{Echo, cores_of, field, thread_named};

tests! {
    ALL: row_42_a_setting_that_is_off_makes_none_of_its_system_calls;
    SHM: row_34_workers_block_signals,
        row_35_a_limit_on_threads_is_named_and_foreseen,
        row_41_only_a_pinned_worker_keeps_the_control_thread_waking,
        row_42_a_forbidden_pinning_gives_its_true_cause;
    GUEST_SHM: row_41_a_worker_is_pinned_again_when_its_core_comes_back;
}

fn row_34_workers_block_signals(_: &Net) {
    let worker = |name| config(&format!("workers.pinning=off workers.named.{name}.idle=sleep"));
    let _runtime = Runtime::start(&worker("of-runtime"), |_| Echo).unwrap();
    let _handle = Handle::spawn(&worker("of-handle")).unwrap();
    for name in ["of-runtime", "of-handle"] {
        let mask = field(thread_named(name).join("status"), "SigBlk:");
        assert_ne!(u64::from_str_radix(&mask, 16).unwrap() & 1 << (libc::SIGTERM - 1), 0);
    }
}

fn row_35_a_limit_on_threads_is_named_and_foreseen(net: &Net) {
    let directory = format!("SIDELANE_DIR={}", net.directory.path().display());
    Process::wrapped(&["env", &directory], "client", "", "", |_| {
        // The limit does not hold for root.
        if getuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        }
        under_limit(Resource::Nproc, 1, || {
            let parts = ["RLIMIT_NPROC, now 1", "ulimit -u", "pids.max"];
            assert_names(Runtime::start(&config(""), |_| Echo).unwrap_err(), &parts);
            assert_names(doctors_errors(&config("")), &parts);
        });
    })
    .finish();
}

fn row_41_a_worker_is_pinned_again_when_its_core_comes_back(_: &Net) {
    shell(
        "mkdir /tmp/cpuset; mount -t cgroup2 none /tmp/cpuset; cd /tmp/cpuset; \
         echo +cpuset >cgroup.subtree_control; mkdir pinned",
    );
    let inside = ["sh", "-c", "echo $$ >/tmp/cpuset/pinned/cgroup.procs; exec \"$0\" \"$@\""];
    let mut service = Process::wrapped(&inside, "client", "", "", |_| {
        tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_ansi(false).init();
        let config = config("workers.cores=1");
        let _runtime = Runtime::start(&config, |_| Echo).unwrap();
        say("started");
        hear();
        let cores = ["sidelane-0", "sidelane-ctl"].map(|name| cores_of(thread_named(name)));
        assert_eq!(cores, [[1], [0]]);
    });
    service.hear();
    shell("echo 0 >/tmp/cpuset/pinned/cpuset.cpus");
    assert_names(service.hear(), &["no longer pinned", "sidelane-0", "core=1"]);
    shell("echo 0-1 >/tmp/cpuset/pinned/cpuset.cpus");
    assert_names(service.hear(), &["pinned again", "sidelane-0", "core=1"]);
    service.say("look");
    service.finish();
}

fn row_41_only_a_pinned_worker_keeps_the_control_thread_waking(net: &Net) {
    Process::client(&net.address(), "", |node| {
        // Once the control thread has answered, it has named itself. An open listener would wake it.
        let address = node.address.clone();
        node.listen(address).unwrap().close();
        let status = thread_named("sidelane-ctl").join("status");
        let wakeups = || field(status.clone(), "voluntary_ctxt_switches:");
        let handle = Handle::spawn(&config("")).unwrap();
        let worker = thread_named("sidelane-0");
        let pinned = cores_of(worker.clone());
        // As `taskset -p` would, from outside.
        let thread = worker.file_name().unwrap().to_str().unwrap().parse().unwrap();
        let anywhere = rustix::thread::sched_getaffinity(None).unwrap();
        rustix::thread::sched_setaffinity(rustix::thread::Pid::from_raw(thread), &anywhere)
            .unwrap();
        eventually("it is pinned again", || cores_of(worker.clone()) == pinned);
        drop(handle);
        eventually("the control thread stays asleep", || {
            let before = wakeups();
            std::thread::sleep(Duration::from_millis(1200));
            wakeups() == before
        });
    })
    .finish();
}

const PINNING: [i64; 1] = [libc::SYS_sched_setaffinity];
pub const NUMA: [i64; 2] = [libc::SYS_mbind, libc::SYS_get_mempolicy];
/// The other calls in systemd's `@resources` that the C library names.
const UNUSED: [i64; 9] = [
    libc::SYS_ioprio_set,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
    libc::SYS_set_mempolicy,
    libc::SYS_setpriority,
    libc::SYS_setrlimit,
];

/// From now on, any thread that makes one of these calls meets `action`.
pub fn forbid(calls: &[i64], action: SeccompAction) {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    let machine = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, machine).unwrap();
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// Uses a runtime, a handle, an endpoint and, where there are any, a stream.
fn use_everything(address: &str, settings: &str) {
    let runtime = Runtime::start(&config(settings), |_| Echo).unwrap();
    let listener = runtime.listen(address).unwrap();
    let handle = Handle::spawn(&config(settings)).unwrap();
    handle.connect(listener.address()).wait(DEADLINE).unwrap();
    let mut client = Node::new(settings);
    let conn = client.dial(listener.address().as_ref());
    client.round_trip(conn, &payload(MIB, 0));
    listener.close();
    if !STREAMS.iter().any(|(scheme, _)| address.starts_with(scheme)) {
        return;
    }

    let listener = Listener::bind_with(address, &config(settings)).unwrap();
    let mut stream = Stream::connect_with(listener.local_addr(), &config(settings)).unwrap();
    stream.write_all(b"x").unwrap();
    listener.accept().unwrap().0.read_exact(&mut [0]).unwrap();
}

fn row_42_a_setting_that_is_off_makes_none_of_its_system_calls(net: &Net) {
    let scripts: [Script; 3] = [
        |node| {
            forbid(&[&PINNING[..], &NUMA, &UNUSED].concat(), SeccompAction::KillProcess);
            use_everything(&node.address, "workers.pinning=off pool.numa=off");
        },
        |node| {
            forbid(&[&PINNING[..], &UNUSED].concat(), SeccompAction::KillProcess);
            use_everything(&node.address, "workers.pinning=off pool.numa=prefer");
        },
        |node| {
            forbid(&[&NUMA[..], &UNUSED].concat(), SeccompAction::KillProcess);
            use_everything(&node.address, "workers.pinning=require pool.numa=off");
        },
    ];
    for script in scripts {
        Process::client(&net.address(), "workers.pinning=off", script).finish();
    }
}

fn row_42_a_forbidden_pinning_gives_its_true_cause(_: &Net) {
    Process::client("", "", |_| {
        forbid(&PINNING, SeccompAction::Errno(libc::EPERM as u32));
        let start = |settings| Runtime::start(&config(settings), |_| Echo);
        let parts = ["not permitted", "sched_setaffinity"];
        assert_names(start("workers.pinning=require").unwrap_err(), &parts);
        assert_names(
            start("workers.pinning=prefer").unwrap().workers()[0].warnings.concat(),
            &parts,
        );
        Endpoint::new(&config("")).unwrap();
    })
    .finish();
}
