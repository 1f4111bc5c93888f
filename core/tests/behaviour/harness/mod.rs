//! Lists the tests for each transport, and gives them addresses, endpoints and peer processes.

mod authority;
pub mod certificates;
mod node;
mod process;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Trial};
pub(crate) use node::wait_for;
pub use node::{Node, Seen};
pub use process::{Process, Script, hear, say, say_warnings};
use sidelane::{Config, ConnId, Transport};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// Generous, because the guest is slow. Nothing passes by waiting this out.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// The groups that a test is in, and its transport in each.
pub type Groups = &'static [(&'static str, Transport)];
pub const SHM: Groups = &[("shm", Transport::Shm)];
pub const RDMA: Groups = &[("rdma", Transport::Rdma)];
pub const TCP: Groups = &[("tcp", Transport::Tcp)];
pub const TLS: Groups = &[("tls", Transport::Tls)];
pub const ALL: Groups = &[SHM[0], RDMA[0], TCP[0], TLS[0]];
pub const ALL_BUT_TLS: Groups = &[SHM[0], RDMA[0], TCP[0]];
pub const TCP_AND_TLS: Groups = &[TCP[0], TLS[0]];
/// On one host, where it comes to shared memory.
pub const AUTO: Groups = &[("auto", Transport::Auto)];
/// For what happens while connecting.
pub const ALL_AND_AUTO: Groups = &[SHM[0], RDMA[0], TCP[0], TLS[0], AUTO[0]];
pub const REMOTE_AND_AUTO: Groups = &[RDMA[0], TCP[0], TLS[0], AUTO[0]];
pub const AUTO_ON_A_CARD: Groups = &[("rdma", Transport::Auto)];
pub const TLS_ON_A_CARD: Groups = &[("rdma", Transport::Tls)];
pub const GUEST_AUTO: Groups = &[("guest", Transport::Auto)];
pub const TWO_HOSTS_AUTO: Groups = &[("two_hosts", Transport::Auto)];
/// The two that bypass the kernel.
pub const BOTH: Groups = &[SHM[0], RDMA[0]];
/// Those that cross hosts.
pub const REMOTE: Groups = &[RDMA[0], TCP[0], TLS[0]];
/// Those that need no device.
pub const SHM_AND_TCP: Groups = &[SHM[0], TCP[0], TLS[0]];
/// Those that have byte streams.
pub const STREAMS: Groups = &[SHM[0], RDMA[0], TCP[0]];
pub const GUEST_SHM: Groups = &[("guest", Transport::Shm)];
pub const GUEST_RDMA: Groups = &[("guest", Transport::Rdma)];
pub const REMOVAL: Groups = &[("removal", Transport::Rdma)];
pub const TWO_HOSTS: Groups = &[("two_hosts", Transport::Rdma)];
pub const TWO_HOSTS_TCP: Groups = &[("two_hosts", Transport::Tcp)];

pub type Test = (&'static str, Groups, fn(&Net));

macro_rules! tests {
    ($($groups:ident: $($test:ident),+;)+) => {
        pub fn tests() -> Vec<$crate::harness::Test> {
            vec![$($((concat!(module_path!(), "::", stringify!($test)), $crate::harness::$groups, $test),)+)+]
        }
    };
}
pub(crate) use tests;

pub fn main(modules: &[Vec<Test>]) {
    process::take_role();
    let chosen = std::env::var("SIDELANE_TEST_GROUPS").unwrap_or("shm".into());
    let trials = modules.iter().flatten().flat_map(|&(name, groups, test)| {
        let chosen = &chosen;
        let is_chosen =
            move |(group, _): &&(&str, _)| chosen.split(',').any(|chosen| chosen == *group);
        groups.iter().filter(is_chosen).map(move |&(group, transport)| {
            let run = move || {
                test(&Net::new(transport));
                Ok(())
            };
            Trial::test(name.replacen("behaviour", group, 1), run)
        })
    });
    // Some tests spin, and some count what the whole process holds.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let trials: Vec<_> = trials.collect();
    assert!(!trials.is_empty(), "there is no group {chosen:?}");
    libtest_mimic::run(&arguments, trials).exit();
}

/// `quick` normally, and `full` under `SIDELANE_TEST_FULL`, which the soak sets.
pub fn repeats(quick: usize, full: usize) -> usize {
    if std::env::var_os("SIDELANE_TEST_FULL").is_some() { full } else { quick }
}

/// Whether this runs on Soft-RoCE in the guest, as opposed to a real device.
pub fn is_guest() -> bool {
    std::env::var_os("SIDELANE_TEST_SOFT_ROCE").is_some()
}

/// A random source whose seed is printed, and can be given in `SIDELANE_TEST_SEED`.
pub fn random() -> fastrand::Rng {
    let seed = std::env::var("SIDELANE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    eprint!("(seed {seed}) ");
    fastrand::Rng::with_seed(seed)
}

/// Settings such as `"pool.size=1MiB timeouts.close=1s"`, on top of a small pool and slack deadlines.
/// There are buffers for one deep window, so that it keeps changing hands.
pub fn config(settings: &str) -> Config {
    let base = "pool.size=8MiB pool.numa=off workers.idle=sleep connection.ring=64KiB timeouts.connect=60s \
                timeouts.accept=60s auto.timeout=60s timeouts.close=60s timeouts.operation=80s rdma.shared_buffers=1200KiB";
    let tls = certificates::common_settings();
    let pairs = base
        .split_whitespace()
        .chain(tls.split_whitespace())
        .chain(settings.split_whitespace())
        .map(|pair| pair.split_once('=').unwrap());
    pairs.fold(Config::builder(), |builder, (key, value)| builder.set(key, value)).build().unwrap()
}

/// Bytes that differ with `seed` and along their length.
pub fn payload(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn shell(command: &str) {
    let status = std::process::Command::new("sh").args(["-ec", command]).status().unwrap();
    assert!(status.success(), "{command}: {status}");
}

/// The descriptors and the memfd mappings that a process has, less the buffers that stay with a card
/// from its first connection on.
pub fn resources(pid: u32) -> (usize, usize) {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    (
        std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        maps.matches("memfd:sidelane").count() - maps.matches("memfd:sidelane-shared").count(),
    )
}

/// The inode and the offset that these bytes have, by the kernel's record of our mappings.
pub fn file_position(bytes: &[u8]) -> (u64, usize) {
    let (address, hex) = (bytes.as_ptr().addr(), |text| usize::from_str_radix(text, 16).unwrap());
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let position = maps.lines().find_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let range = columns[0].split_once('-').map(|(start, end)| hex(start)..hex(end))?;
        range
            .contains(&address)
            .then(|| (columns[4].parse().unwrap(), hex(columns[2]) + address - range.start))
    });
    position.unwrap()
}

/// One test's transport.
pub struct Net {
    pub transport: Transport,
    pub directory: tempfile::TempDir,
    addresses: AtomicUsize,
}

impl Net {
    pub fn new(transport: Transport) -> Self {
        let directory = tempfile::tempdir().unwrap();
        if transport == Transport::Tls {
            certificates::issue_common(directory.path());
        }
        Self { transport, directory, addresses: 0.into() }
    }

    pub fn is_shm(&self) -> bool {
        self.transport == Transport::Shm
    }

    /// With or without TLS.
    pub fn is_tcp(&self) -> bool {
        matches!(self.transport, Transport::Tcp | Transport::Tls)
    }

    /// It may be a guest's, which is slow.
    pub fn is_rdma(&self) -> bool {
        self.transport == Transport::Rdma
    }

    pub fn ip() -> String {
        std::env::var("SIDELANE_TEST_IP").expect("SIDELANE_TEST_IP names the RDMA device's address")
    }

    /// A loopback address of this process's own. Clients call from 127.0.0.1, so neither they nor
    /// another test can take a port that this one has left vacant.
    pub fn loopback() -> Ipv4Addr {
        Ipv4Addr::from(127 << 24 | 1 << 23 | std::process::id())
    }

    /// An address to listen at. Its port, if it has one, is 0.
    pub fn address(&self) -> String {
        match self.transport {
            Transport::Shm => format!(
                "shm://{}/{}",
                self.directory.path().display(),
                self.addresses.fetch_add(1, Ordering::Relaxed)
            ),
            Transport::Tcp | Transport::Tls | Transport::Auto => {
                format!("{}://{}:0", self.transport, Self::loopback())
            }
            Transport::Rdma => format!("rdma://{}:0", Self::ip()),
            other => panic!("the harness has no address for {other:?}"),
        }
    }

    /// An address that nobody listens at, but that could be listened at.
    pub fn vacant_address(&self) -> String {
        Node::new("").listen(self.address()).unwrap().address().to_string()
    }

    pub fn service(&self, address: &str, name: &str) -> String {
        format!("{address}{}{name}", if self.is_shm() { '#' } else { '/' })
    }

    /// A process that listens, and then runs `script`.
    pub fn server(&self, settings: &str, script: Script) -> Process {
        Process::server(&self.address(), settings, script)
    }

    /// A server process, and a client of it in this process, both with these settings.
    pub fn pair(&self, settings: &str, script: Script) -> (Node, ConnId, Process) {
        let (server, mut client) = (self.server(settings, script), Node::new(settings));
        let conn = client.dial(&server.address);
        (client, conn, server)
    }
}
