//! Telling a dead host from a stopped process. The peer's kernel answers for it, so the test is
//! whether any segment at all has come.
//!
//! Each side's kernel sends a keep-alive probe every second, and ends an idle connection by itself.
//! But it does not probe while it has bytes queued, and then takes a quarter of an hour to give up.
//! `TCP_USER_TIMEOUT` would shorten that, and would also kill a live peer behind a full window. So
//! while bytes are queued, we count segments. Behind a full window our own probes come ever more
//! rarely, but the peer's keep-alive goes on.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::TcpKeepalive;

use super::socket::Socket;
use super::sys;
use crate::base::millis;

const PROBE_EVERY: Duration = Duration::from_secs(1);
/// Linux 6.15's limit on the time between retransmissions, which `libc` does not name yet.
const TCP_RTO_MAX_MS: i32 = 44;

/// Has the kernel give up on an idle connection after `timeout`, rounded up to whole seconds.
pub(super) fn keep_alive(socket: &Socket, timeout: Duration) -> io::Result<()> {
    // With it, a full window is probed often enough even if a proxy swallows the peer's keep-alive.
    let _ = sys::set_tcp_option(
        socket.as_fd(),
        TCP_RTO_MAX_MS,
        millis(PROBE_EVERY.max(timeout / 4)) as i32,
    );
    let probes = millis(timeout).div_ceil(millis(PROBE_EVERY)) as u32 - 1;
    let keep_alive = TcpKeepalive::new().with_time(PROBE_EVERY).with_interval(PROBE_EVERY);
    socket.set_tcp_keepalive(&keep_alive.with_retries(probes))
}

/// What the kernel knows of a connection.
#[derive(Clone, Copy)]
pub(super) struct Vitals {
    /// The peer's kernel has yet to acknowledge something.
    pub(super) has_queued: bool,
    segments: u32,
    /// In milliseconds.
    since_ack: u64,
}

impl Vitals {
    pub(super) fn of(socket: &Socket) -> Self {
        let info = sys::tcp_info(socket.as_fd());
        Self {
            has_queued: info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
            segments: info.tcpi_segs_in,
            since_ack: info.tcpi_last_ack_recv.into(),
        }
    }
}

/// The count of segments, and when it last rose.
#[derive(Clone, Copy)]
struct Heard {
    segments: u32,
    at: u64,
    /// The time was put forward, which happens once, so that a program that seldom polls finds out too.
    is_excused: bool,
}

/// Times are in milliseconds.
#[derive(Default)]
pub(super) struct Liveness {
    /// Something was written since the last tick.
    pub(super) has_written: bool,
    /// Known while bytes are queued.
    heard: Option<Heard>,
}

impl Liveness {
    /// Whether bytes may be queued.
    pub(super) fn is_watching(&self) -> bool {
        self.has_written || self.heard.is_some()
    }

    /// How long the peer's host has been silent, if bytes are queued for it. An idle connection's
    /// `vitals` are not asked for.
    pub(super) fn silence(
        &mut self,
        (now, last_tick): (u64, u64),
        vitals: impl FnOnce() -> Vitals,
    ) -> Option<u64> {
        let was_away = now.saturating_sub(last_tick) > millis(PROBE_EVERY);
        let vitals = self.is_watching().then(vitals).filter(|vitals| vitals.has_queued);
        self.has_written = false;
        self.heard = vitals.map(|Vitals { segments, since_ack, .. }| {
            let just_now = Heard { segments, at: now, is_excused: false };
            match self.heard {
                Some(heard) if heard.segments != segments => just_now,
                // While we did not read, the peer's own queue may have stopped its keep-alive.
                Some(heard) if was_away && !heard.is_excused => {
                    Heard { is_excused: true, ..just_now }
                }
                Some(heard) => heard,
                None if was_away => just_now,
                // It was idle until now, so the keep-alive has had its answers if the host is there.
                None => Heard { at: now.saturating_sub(since_ack), ..just_now },
            }
        });
        self.heard.map(|heard| now - heard.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queued(segments: u32, since_ack: u64) -> impl FnOnce() -> Vitals {
        move || Vitals { has_queued: true, segments, since_ack }
    }

    #[test]
    fn silence_counts_from_before_the_write_and_ends_with_any_segment() {
        let mut liveness = Liveness::default();
        assert_eq!(liveness.silence((10_000, 9900), || panic!("it is idle")), None);
        liveness.has_written = true;
        assert_eq!(liveness.silence((10_100, 10_000), queued(7, 3000)), Some(3000));
        assert_eq!(liveness.silence((10_200, 10_100), queued(7, 3100)), Some(3100));
        assert_eq!(liveness.silence((10_300, 10_200), queued(8, 3200)), Some(0));
        assert_eq!(liveness.silence((10_400, 10_300), queued(8, 3300)), Some(100));
    }

    #[test]
    fn time_in_which_nobody_polled_is_excused_once() {
        let mut liveness = Liveness { has_written: true, ..Liveness::default() };
        assert_eq!(liveness.silence((100, 0), queued(7, 0)), Some(0));
        assert_eq!(liveness.silence((60_000, 100), queued(7, 59_900)), Some(0));
        assert_eq!(liveness.silence((70_000, 60_000), queued(7, 69_900)), Some(10_000));
    }
}
