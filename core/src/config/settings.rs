//! Every setting: its key, its builder method, its default and its legal range.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use sidelane_mempool::Pool;

use super::value::{
    Cores, Count, File, Flag, Groups, Host, Idling, Insistence, Ip, Kind, Read, Size, Time,
    Transports, Users, Value,
};
use super::{ConfigBuilder, NamedWorker};
use crate::base::MAX_MESSAGE;
use crate::{Address, Credentials, Idle, Policy, Transport};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
pub(super) const POOL_SIZES: RangeInclusive<usize> = 256 * KIB..=Pool::MAX_SIZE;
const DAY: Duration = Duration::from_secs(24 * 3600);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(1)..=DAY;

macro_rules! settings {
    ($(
        $(#[doc = $doc:literal])*
        $key:literal $field:ident($argument:ty): $type:ty as $kind:ident = $default:expr
        $(, $range:expr)?;
    )*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Settings {
            $(pub(crate) $field: $type,)*
            pub(crate) named: Vec<NamedWorker>,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* named: Vec::new() }
            }
        }

        impl Settings {
            pub(super) const KEYS: &[&str] = &[$($key),*];

            /// `None` for an unknown key.
            pub(super) fn assign(&mut self, key: &str, value: &Value) -> Option<Read<()>> {
                match key {
                    $($key => Some($kind::read(value).map(|value| self.$field = value)),)*
                    _ => None,
                }
            }

            pub(super) fn shown(&self) -> Vec<(&'static str, Option<String>)> {
                vec![$(($key, $kind::show(&self.$field))),*]
            }

            pub(super) fn check_ranges(&self) -> Result<(), (String, String)> {
                $($(
                    for value in Option::<$argument>::from(self.$field).iter() {
                        within::<$kind, _>(value, $range).map_err(|cause| ($key.to_owned(), cause))?;
                    }
                )?)*
                Ok(())
            }
        }

        impl ConfigBuilder {$(
            $(#[doc = $doc])*
            #[doc = concat!("\n\nThe key is `", $key, "`.")]
            #[must_use]
            pub fn $field(mut self, value: $argument) -> Self {
                self.settings.$field = value.into();
                self
            }
        )*}
    };
}

settings! {
    /// Runs one worker on each of these cores.
    "workers.cores" cores(&[usize]): Vec<usize> as Cores = Vec::new();
    /// Runs this many workers, on distinct physical cores picked from the process's cpuset.
    "workers.count" count(usize): Option<usize> as Count = None, 1..=1024;
    /// What a worker does when it has no work.
    "workers.idle" idle(Idle): Idle as Idling = Idle::Spin;
    /// How long an adaptive worker spins before it sleeps.
    "workers.spin_for" spin_for(Duration): Duration as Time = Duration::from_micros(200), Duration::ZERO..=DAY;
    /// Whether workers must be pinned.
    "workers.pinning" pinning(Policy): Policy as Insistence = Policy::Require;
    /// How many items a worker's mailbox holds.
    "workers.mailbox" mailbox(usize): usize as Count = 1024, 1..=1 << 24;

    /// The bytes in each endpoint's pool.
    "pool.size" pool_size(usize): usize as Size = 64 * MIB, POOL_SIZES;
    /// Whether pools must be on hugepages.
    "pool.hugepages" hugepages(Policy): Policy as Insistence = Policy::Prefer;
    /// Whether a pool must be on its worker's NUMA node.
    "pool.numa" numa(Policy): Policy as Insistence = Policy::Prefer;

    /// The longest message that is copied and not lent. A power of two.
    "connection.small_message" small_message(usize): usize as Size = 2 * KIB, 64..=64 * KIB;
    /// The longest message that this side takes.
    "connection.max_message" max_message(usize): usize as Size = MAX_MESSAGE, 64 * KIB..=MAX_MESSAGE;
    /// The bytes in each direction's ring over shared memory and TCP. A power of two. By default
    /// 8 of an endpoint's connections get 2 MiB, and the rest 64 KiB. Over shared memory, the 8 are those that stream.
    "connection.ring" ring(usize): Option<usize> as Size = None, 4 * KIB..=1024 * MIB;
    /// The packets that can be on their way in each direction over RDMA. At its default of 8, a
    /// busy connection gets more and longer ones, and one of very many gets fewer.
    "connection.credits" credits(usize): usize as Count = Settings::DEFAULT_CREDITS, 1..=255;
    /// The one-sided operations that a connection can have unfinished.
    "connection.operations" operations(usize): usize as Count = Settings::DEFAULT_OPERATIONS, 1..=4096;
    /// The calls that can wait for their responses on one connection.
    "connection.calls" calls(usize): usize as Count = 4096, 1..=1 << 20;
    /// The streamed calls that the peer can have open on one connection.
    "connection.streams" streams(usize): usize as Count = 1024, 0..=1 << 20;
    /// The bytes of the pool that one connection can tie up before it has to wait. By default, a
    /// quarter of the pool, and less as other connections hold more.
    "connection.loan_bytes" loan_bytes(usize): Option<usize> as Size = None, 0..=Pool::MAX_SIZE;

    /// The connections that an endpoint can have.
    "limits.connections" connections(usize): usize as Count = 4096, 1..=1 << 19;
    /// The requests that can wait for an answer at one address.
    "limits.pending_requests" pending_requests(usize): usize as Count = 1024, 1..=1 << 20;

    /// How long one attempt to connect may take, redirects included.
    "timeouts.connect" connect_timeout(Duration): Duration as Time = Duration::from_secs(10), TIMEOUTS;
    /// How long a request may wait for its answer.
    "timeouts.accept" accept_timeout(Duration): Duration as Time = Duration::from_secs(5), TIMEOUTS;
    /// How long a one-sided operation may take before its connection is closed.
    "timeouts.operation" operation_timeout(Duration): Duration as Time = Duration::from_secs(30), TIMEOUTS;
    /// How long a graceful close may take.
    "timeouts.close" close_timeout(Duration): Duration as Time = Duration::from_secs(5), TIMEOUTS;
    /// How long a peer may leave messages untaken before it is reported as stalled. Zero is off.
    "timeouts.stall" stall_timeout(Duration): Duration as Time = Duration::ZERO, Duration::ZERO..=DAY;

    /// The local address to connect from, which picks the card.
    "rdma.source" rdma_source(IpAddr): Option<IpAddr> as Ip = None;
    /// The type-of-service byte: DSCP and ECN on RoCE, and on InfiniBand the QoS class of the path query.
    "rdma.traffic_class" traffic_class(usize): Option<usize> as Count = None, 0..=255;
    /// The card waits 4.096 µs × 2 to this power for an acknowledgement.
    "rdma.ack_timeout" ack_timeout(usize): usize as Count = 17, 1..=31;
    /// How often the card sends again before it gives up. 7 would mean for ever on Soft-RoCE.
    "rdma.retries" retries(usize): usize as Count = 6, 0..=6;
    /// How often a connection is probed, so that a dead host is noticed when idle.
    "rdma.heartbeat" heartbeat(Duration): Duration as Time = Duration::from_millis(500), TIMEOUTS;
    /// Whether peers may read this side's memory. Without it, this side cannot send large messages,
    /// and its windows can only be written.
    "rdma.remote_reads" remote_reads(bool): bool as Flag = true;
    /// The entries in an endpoint's completion queue, which bound its RDMA connections.
    "rdma.completion_queue" completion_queue(usize): usize as Count = 32_767, 64..=1 << 22;
    /// The bytes of buffers that an endpoint's connections on one card share, for the deep windows
    /// of those that are busy. By default a sixteenth of the pool, and at most 64 MiB.
    "rdma.shared_buffers" shared_buffers(usize): Option<usize> as Size = None, 0..=1024 * MIB;

    /// How long a peer's host may be silent over TCP before it counts as dead. Its kernel answers for
    /// a process that is stopped.
    "tcp.timeout" tcp_timeout(Duration): Duration as Time = Duration::from_secs(4), Duration::from_secs(3)..=Duration::from_secs(120);

    /// A PEM file with this side's certificate, and then any that link it to its authority.
    "tls.certificate" tls_certificate(PathBuf): Option<PathBuf> as File = None;
    /// A PEM file with that certificate's private key.
    "tls.key" tls_key(PathBuf): Option<PathBuf> as File = None;
    /// A PEM file with the certificates of the authorities that this side trusts to sign its peers'.
    "tls.authority" tls_authority(PathBuf): Option<PathBuf> as File = None;
    /// Whether a server's clients must show a certificate that the authority has signed.
    "tls.client_certificates" tls_client_certificates(Policy): Policy as Insistence = Policy::Off;
    /// The name that a server's certificate must have, in place of the host in its address.
    "tls.server_name" tls_server_name(String): Option<String> as Host = None;
    /// Whether an endpoint may have TLS connections beside peers that can read its pool, and so
    /// those connections' plain text.
    "tls.share_pool" tls_share_pool(bool): bool as Flag = false;

    /// What `auto://` may use, in any order. The two sides meet over TLS if that is listed, and
    /// else over TCP.
    "auto.transports" auto_transports(&[Transport]): Vec<Transport> as Transports = vec![Transport::Shm, Transport::Rdma, Transport::Tcp];
    /// How long `auto://` tries each better transport before it goes on to the next.
    "auto.timeout" auto_timeout(Duration): Duration as Time = Duration::from_secs(2), TIMEOUTS;

    /// Other users whom this side will connect with over shared memory.
    "shm.allow_users" allow_users(&[u32]): Vec<u32> as Users = Vec::new();
    /// Groups whose members this side will connect with over shared memory.
    "shm.allow_groups" allow_groups(&[u32]): Vec<u32> as Groups = Vec::new();
    /// Whether a same-host peer's bytes are copied before the application sees them, so that a
    /// peer that is not trusted cannot change them under a reference.
    "shm.copy_received" copy_received(bool): bool as Flag = false;

    /// The bytes that a stream holds in each direction, rounded up to a power of two. By default
    /// 1 MiB over shared memory, and 256 KiB over RDMA.
    "stream.buffer" stream_buffer(usize): Option<usize> as Size = None, 4 * KIB..=256 * MIB;
    /// The longest that a stream's wait spins before it sleeps.
    "stream.spin_for" stream_spin_for(Duration): Duration as Time = Duration::from_micros(100), Duration::ZERO..=DAY;

    /// Whether `sidelane stat` can see the endpoint.
    "stats.serve" serves_stats(bool): bool as Flag = true;
}

impl Settings {
    pub(crate) const DEFAULT_CREDITS: usize = 8;
    pub(crate) const DEFAULT_OPERATIONS: usize = 32;

    pub(crate) fn shared_buffer_bytes(&self) -> usize {
        self.shared_buffers.unwrap_or((self.pool_size / 16).min(64 * MIB))
    }

    /// A stream is twice as fast in a ring that outgrows a core's cache, since its writer then need
    /// not take each line from the reader. A thousand such rings would be gigabytes.
    pub(crate) const LARGE_RING: usize = 2 * MIB;
    pub(crate) const LARGE_RINGS: usize = 8;

    /// For a connection whose ring keeps its size.
    pub(crate) fn ring_for(&self, slot: usize) -> usize {
        let usual = if slot < Self::LARGE_RINGS { Self::LARGE_RING } else { 64 * KIB };
        self.ring.unwrap_or(usual.max(4 * self.small_message))
    }

    /// Over RDMA it is locked in memory, which is scarcer.
    pub(crate) fn buffer_for(&self, transport: Transport) -> usize {
        let usual = if transport == Transport::Shm { MIB } else { 256 * KIB };
        self.stream_buffer.map_or(usual, usize::next_power_of_two)
    }

    /// What the two sides of an `auto://` connection meet on.
    pub(crate) fn meeting_transport(&self) -> Transport {
        if self.auto_transports.contains(&Transport::Tls) { Transport::Tls } else { Transport::Tcp }
    }

    /// The transport on which a client and a server first reach each other at an address.
    pub(crate) fn first_transport(&self, address: &Address) -> Transport {
        match address.transport() {
            Transport::Auto => self.meeting_transport(),
            transport => transport,
        }
    }

    /// The settings that name files.
    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.tls_certificate, &mut self.tls_key, &mut self.tls_authority]
            .into_iter()
            .flatten()
    }

    /// Whether a same-host peer's user may connect with this side.
    pub(crate) fn admits(&self, peer: &Credentials) -> bool {
        peer.uid == rustix::process::geteuid().as_raw()
            || self.allow_users.contains(&peer.uid)
            || peer.groups.iter().chain([&peer.gid]).any(|group| self.allow_groups.contains(group))
    }
}

pub(super) fn within<K: Kind<T>, T: PartialOrd>(value: &T, range: RangeInclusive<T>) -> Read<()> {
    if range.contains(value) {
        return Ok(());
    }
    let [value, least, most] = [value, range.start(), range.end()]
        .map(|v| K::show(v).unwrap_or_default().replace('"', ""));
    Err(format!("{value} is out of range; choose from {least} to {most}"))
}
