//! The calls that wait for their responses, and their deadlines.
//!
//! A call's slot follows from its serial number, so calls that end in order pass through the table
//! as through a ring. Making one reads no clock. Every few microseconds while any is open, the clock
//! is read once, and that time stands for all that were made since the last reading. They get timers
//! only when the first of them could be due, by when most have long ended. A few are
//! [timed exactly](super::sampling), for the counters.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::deadlines::Lookahead;
use super::relay::Relays;
use super::sampling::{Sample, Sampler};
use super::streams::Streams;
use crate::base::timers::{TimerId, Timers, deadline_after};
use crate::base::{Watched, new_timer, set_timer, unlikely};
use crate::stats::WorkerMeters;
use crate::transport::Local;
use crate::{CallId, Clock, ConnId, Error, PerConnection, Result, StreamEnd};

/// Of the CPU's counter: about 20 microseconds on x86-64.
const CYCLES_BETWEEN_LOOKS: u64 = 1 << 16;
/// How often a sleeping endpoint looks at a clock that is moved by hand.
const MANUAL_CLOCK_NAP: Duration = Duration::from_millis(1);
const MAX_OPEN: usize = 1 << 24;
const FIRST_SLOTS: usize = 16;
/// With this many readings kept, the calls of the older half get their timers.
const MAX_STAMPS: usize = 128;
const FREE: u64 = 0;

#[derive(Clone, Copy)]
#[repr(align(32))]
struct Slot {
    serial: u64,
    conn: ConnId,
    token: u64,
    timeout_ns: u64,
}

impl Slot {
    const FREE: Self = Self { serial: FREE, conn: ConnId::NONE, token: 0, timeout_ns: 0 };

    fn id(&self) -> CallId {
        CallId { conn: self.conn, serial: self.serial }
    }
}

/// What few calls have, and must be seen to when they end.
#[derive(Clone, Copy, Default)]
struct Watch {
    timer: Option<TimerId>,
    sample: Option<Sample>,
}

/// At most 292 years, which converts to a float in one instruction.
#[inline(always)]
pub(super) fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().min(i64::MAX as u128) as u64
}

pub(crate) struct Calls {
    /// A power of two of them, or none.
    slots: Vec<Slot>,
    open: usize,
    /// The most that can be open on one connection.
    pub(super) per_connection: usize,
    next_serial: u64,
    /// The least timeout among the calls since the last reading.
    shortest_ns: u64,
    /// The next serial number at each reading, and the time.
    stamps: VecDeque<(u64, Instant)>,
    /// No call that has a stamp but no timer is due before this.
    horizon: Option<Instant>,
    /// The calls before this one have timers.
    first_untimed: u64,
    /// Beside each slot.
    watches: Vec<Watch>,
    /// No call from this one on has a timer or is a sample.
    first_unwatched: u64,
    timers: Timers,
    pub(super) sampler: Sampler,
    pub(super) meters: Arc<WorkerMeters>,
    /// By the connection's slot: the serial numbers of its calls before `first_unlisted`, of which
    /// some have ended. Only a close needs them, so only a close brings them up to date.
    lists: Vec<Vec<u64>>,
    first_unlisted: u64,
    looked_at: u64,
    cycles_between_looks: u64,
    pub(crate) clock: Clock,
    /// Wakes a sleeping endpoint. It is left set, so that most sleeps need not set it.
    alarm: Watched<OwnedFd>,
    alarm_at: Option<Instant>,
    // What a plain call never touches.
    pub(crate) streams: Streams,
    /// Kept for its capacity: the streams that are about to be told of room.
    pub(super) ready: Vec<StreamEnd>,
    pub(super) relays: Relays,
    pub(super) lookahead: PerConnection<Lookahead>,
    /// The connections to close once their calls have ended.
    pub(super) leaving: Vec<ConnId>,
}

impl Calls {
    pub(crate) fn new(clock: Clock, local: &Local, meters: Arc<WorkerMeters>) -> Result<Self> {
        Ok(Self {
            slots: Vec::new(),
            open: 0,
            per_connection: local.settings.calls,
            next_serial: FREE + 1,
            shortest_ns: u64::MAX,
            stamps: VecDeque::with_capacity(MAX_STAMPS),
            horizon: None,
            first_untimed: FREE + 1,
            watches: Vec::new(),
            first_unwatched: FREE + 1,
            timers: Timers::default(),
            sampler: Sampler::new(clock.now(), FREE + 1),
            meters,
            lists: Vec::new(),
            first_unlisted: FREE + 1,
            looked_at: 0,
            // A test must not depend on how fast it runs.
            cycles_between_looks: if clock.is_manual() { 0 } else { CYCLES_BETWEEN_LOOKS },
            clock,
            alarm: new_timer(&local.epoll, Local::NO_TRANSPORT)?,
            alarm_at: None,
            streams: Streams::default(),
            ready: Vec::new(),
            relays: Relays::default(),
            lookahead: PerConnection::new(),
            leaving: Vec::new(),
        })
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.open == 0
    }

    /// Out of bounds while there are no slots.
    #[inline(always)]
    fn place(&self, serial: u64) -> usize {
        serial as usize & self.slots.len().wrapping_sub(1)
    }

    /// What the next call will be known by, if its slot is free.
    #[inline(always)]
    pub(super) fn free_id(&self, conn: ConnId) -> Option<CallId> {
        let serial = self.next_serial;
        (self.slots.get(self.place(serial))?.serial == FREE).then_some(CallId { conn, serial })
    }

    /// Passes over the slots of older calls. At most half are taken, so that costs little.
    pub(super) fn next_id(&mut self, conn: ConnId) -> Result<CallId> {
        loop {
            if let Some(id) = self.free_id(conn) {
                return Ok(id);
            } else if 2 * self.open < self.slots.len() {
                self.next_serial += 1;
                self.sampler.pass_over();
            } else if self.open < MAX_OPEN {
                self.grow();
            } else {
                let remedy = "an endpoint has no more open calls";
                return Err(Error::Limit { limit: MAX_OPEN, remedy });
            }
        }
    }

    /// `id` must be the [next](Self::next_id).
    #[inline(always)]
    pub(super) fn insert(&mut self, CallId { conn, serial }: CallId, timeout_ns: u64, token: u64) {
        let place = self.place(serial);
        self.slots[place] = Slot { serial, conn, token, timeout_ns };
        (self.next_serial, self.open) = (serial + 1, self.open + 1);
        if timeout_ns < self.shortest_ns {
            unlikely();
            self.shortest_ns = timeout_ns;
        }
        if serial == self.sampler.due {
            self.begin_sample();
        }
    }

    /// For the newest call.
    #[cold]
    #[inline(never)]
    fn begin_sample(&mut self) {
        let place = self.place(self.next_serial - 1);
        self.watches[place].sample = Some(self.sampler.take(self.clock.now()));
        self.first_unwatched = self.next_serial;
    }

    #[cold]
    fn grow(&mut self) {
        let len = FIRST_SLOTS.max(2 * self.slots.len());
        let slots = std::mem::replace(&mut self.slots, vec![Slot::FREE; len]);
        let watches = std::mem::replace(&mut self.watches, vec![Watch::default(); len]);
        for (slot, watch) in slots.into_iter().zip(watches).filter(|(slot, _)| slot.serial != FREE)
        {
            let place = self.place(slot.serial);
            (self.slots[place], self.watches[place]) = (slot, watch);
        }
        // So that only a new height of open calls allocates.
        self.timers.reserve(len);
    }

    /// Gives its token.
    #[inline(always)]
    pub(super) fn remove(&mut self, id: CallId) -> Option<u64> {
        let place = self.place(id.serial);
        let slot = self.slots.get_mut(place).filter(|slot| slot.id() == id)?;
        // The serial number of free slots is among these.
        if id.serial < self.first_unwatched {
            return self.remove_watched(place);
        }
        (slot.serial, self.open) = (FREE, self.open - 1);
        Some(slot.token)
    }

    #[cold]
    #[inline(never)]
    fn remove_watched(&mut self, place: usize) -> Option<u64> {
        let slot = Some(&mut self.slots[place]).filter(|slot| slot.serial != FREE)?;
        (slot.serial, self.open) = (FREE, self.open - 1);
        let Watch { timer, sample } = std::mem::take(&mut self.watches[place]);
        timer.and_then(|timer| self.timers.cancel(timer));
        if let Some(Sample { began, weight }) = sample {
            self.meters.calls.note_latency(self.clock.now() - began, weight);
        }
        Some(slot.token)
    }

    /// The open call that a peer's message names, with its marks, and its token.
    pub(super) fn find(&self, conn: ConnId, serial: u64) -> Option<(CallId, u64)> {
        let slot = self.slots.get(self.place(serial)).filter(|_| serial != FREE)?;
        (slot.serial == serial && slot.id().conn() == conn).then(|| (slot.id(), slot.token))
    }

    pub(super) fn token_of(&self, call: CallId) -> Option<u64> {
        self.find(call.conn(), call.serial).map(|(_, token)| token)
    }

    /// The serial numbers of a connection's calls, oldest first. Some of them may have ended.
    pub(super) fn take_list(&mut self, conn: ConnId) -> Vec<u64> {
        let (unlisted, mask) = (self.first_unlisted..self.next_serial, self.slots.len() - 1);
        for serial in unlisted.clone().take(self.slots.len()) {
            let Slot { serial, conn, .. } = self.slots[serial as usize & mask];
            if unlisted.contains(&serial) && conn != ConnId::NONE {
                self.lists.resize_with(self.lists.len().max(conn.index() + 1), Vec::new);
                let list = &mut self.lists[conn.index()];
                if list.len() == list.capacity() {
                    list.retain(|serial| self.slots[*serial as usize & mask].serial == *serial);
                    list.reserve(list.len());
                }
                list.push(serial);
            }
        }
        self.first_unlisted = unlisted.end;
        let mut serials = std::mem::take(&mut self.lists[conn.index()]);
        serials.sort_unstable();
        serials
    }

    #[inline(always)]
    pub(crate) fn are_due_for_a_look(&mut self, cycles: u64) -> bool {
        let is_due =
            !self.is_empty() && cycles.abs_diff(self.looked_at) >= self.cycles_between_looks;
        if is_due {
            self.looked_at = cycles;
        }
        is_due
    }

    /// Stamps new calls, and returns the time.
    pub(super) fn look(&mut self) -> Instant {
        let now = self.clock.now();
        self.sampler.follow_rate(now, self.next_serial);
        if self.next_serial > self.stamps.back().map_or(self.first_untimed, |(end, _)| *end) {
            let shortest = Duration::from_nanos(std::mem::replace(&mut self.shortest_ns, u64::MAX));
            let earliest = deadline_after(now, shortest);
            self.horizon = Some(self.horizon.map_or(earliest, |horizon| horizon.min(earliest)));
            self.stamps.push_back((self.next_serial, now));
        }
        if self.horizon.take_if(|horizon| *horizon <= now).is_some() {
            self.set_timers(self.stamps.len());
        } else if self.stamps.len() == MAX_STAMPS {
            self.set_timers(MAX_STAMPS / 2);
        }
        now
    }

    /// Sets timers for the calls that are still open among those of the oldest `count` readings.
    fn set_timers(&mut self, count: usize) {
        let untimed = self.first_untimed..self.stamps[count - 1].0;
        for serial in untimed.clone().take(self.slots.len()) {
            let place = self.place(serial);
            let Slot { serial, timeout_ns, .. } = self.slots[place];
            if untimed.contains(&serial) {
                let (_, stamp) =
                    self.stamps[self.stamps.partition_point(|(end, _)| *end <= serial)];
                let deadline = deadline_after(stamp, Duration::from_nanos(timeout_ns));
                self.watches[place].timer = Some(self.timers.set(deadline, serial));
            }
        }
        self.first_untimed = untimed.end;
        self.first_unwatched = self.first_unwatched.max(untimed.end);
        self.stamps.drain(..count);
    }

    pub(super) fn take_overdue(&mut self, now: Instant) -> Option<CallId> {
        self.timers.take_due(now).map(|serial| self.slots[self.place(serial)].id())
    }

    /// No call is due before this.
    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        self.timers
            .next_deadline()
            .into_iter()
            .chain(self.horizon)
            .min()
            .filter(|_| !self.is_empty())
    }

    pub(super) fn set_alarm(&mut self, now: Instant) {
        let Some(deadline) = self.next_deadline() else { return };
        let mut delay = deadline.saturating_duration_since(now).max(Duration::from_nanos(1));
        if self.clock.is_manual() {
            delay = delay.min(MANUAL_CLOCK_NAP);
        } else if self.alarm_at.is_some_and(|at| now < at && at <= deadline) {
            return;
        }
        self.alarm_at = Some(deadline);
        set_timer(&self.alarm, delay, Duration::ZERO);
    }
}
