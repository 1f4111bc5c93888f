//! The calls that wait for their responses, and their deadlines.
//!
//! Making a call reads no clock. Every few microseconds while any is open, the clock is read once,
//! and those that are new and still unanswered are stamped with it. They get timers only when the
//! first of them could be due, by when most have long ended.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::CallId;
use crate::control::Port;
use crate::endpoint::tagged::Tag;
use crate::timers::{TimerId, Timers, deadline_after};
use crate::transport::unlikely;
use crate::{Clock, ConnId, Error, Result};

/// Of the CPU's counter: about 20 microseconds on x86-64.
const CYCLES_BETWEEN_LOOKS: u64 = 1 << 16;
/// How often a sleeping endpoint looks at a clock that is moved by hand.
const MANUAL_CLOCK_NAP: Duration = Duration::from_millis(1);
const FREE: u64 = 0;

#[derive(Clone, Copy)]
pub(super) struct Open {
    pub(super) conn: ConnId,
    pub(super) token: u64,
    pub(super) timeout: Duration,
}

struct Slot {
    serial: u64,
    open: Open,
    stamp: Option<Instant>,
    timer: Option<TimerId>,
    /// Whether it is in each of those lists.
    is_new: bool,
    is_stamped: bool,
}

pub(crate) struct Calls {
    slots: Vec<Slot>,
    free: Vec<u32>,
    last_serial: u64,
    /// Slots that may hold a call with no stamp, and one with a stamp but no timer.
    new: Vec<u32>,
    stamped: Vec<u32>,
    /// None of the latter is due before this.
    horizon: Option<Instant>,
    timers: Timers,
    looked_at: u64,
    clock: Clock,
    /// Wakes a sleeping endpoint. It is left set, so that most sleeps need not set it.
    alarm: OwnedFd,
    alarm_at: Option<Instant>,
}

impl Calls {
    pub(crate) fn new(clock: Clock, port: &Port) -> Result<Self> {
        let create = || {
            let alarm = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            let (token, edges) = (EventData::new_u64(Port::OTHER), EventFlags::IN | EventFlags::ET);
            epoll::add(&port.epoll, &alarm, token, edges).map(|()| alarm)
        };
        Ok(Self {
            slots: Vec::new(),
            free: Vec::new(),
            last_serial: FREE,
            new: Vec::new(),
            stamped: Vec::new(),
            horizon: None,
            timers: Timers::default(),
            looked_at: 0,
            clock,
            alarm: create().map_err(|cause| Error::os("create a timer", cause))?,
            alarm_at: None,
        })
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    /// What the next call will be known by, if there is a slot for it already.
    #[inline(always)]
    pub(super) fn free_id(&self, conn: ConnId) -> Option<CallId> {
        Some(CallId { conn, slot: *self.free.last()?, serial: self.last_serial + 1 })
    }

    pub(super) fn next_id(&mut self, conn: ConnId) -> Result<CallId> {
        if self.free.is_empty() && self.slots.len() < Tag::SLOTS {
            self.grow();
        }
        let remedy = "an endpoint has no more open calls";
        self.free_id(conn).ok_or(Error::Limit { limit: Tag::SLOTS, remedy })
    }

    /// `id` must be the [next](Self::next_id).
    #[inline(always)]
    pub(super) fn insert(&mut self, id: CallId, open: Open) {
        self.last_serial = id.serial;
        self.free.pop();
        let slot = &mut self.slots[id.slot as usize];
        (slot.serial, slot.open) = (id.serial, open);
        if !std::mem::replace(&mut slot.is_new, true) {
            self.new.push(id.slot);
        }
    }

    #[cold]
    fn grow(&mut self) {
        let open = Open { conn: ConnId::NONE, token: 0, timeout: Duration::ZERO };
        let (is_new, is_stamped) = (false, false);
        self.slots.push(Slot { serial: FREE, open, stamp: None, timer: None, is_new, is_stamped });
        self.free.push(self.slots.len() as u32 - 1);
        // So that only a new height of open calls allocates.
        for list in [&mut self.free, &mut self.new, &mut self.stamped] {
            list.reserve(self.slots.len() - list.len());
        }
        self.timers.reserve(self.slots.len());
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: CallId) -> Option<&Open> {
        let slot = self.slots.get_mut(id.slot as usize)?;
        if slot.serial != id.serial || slot.open.conn != id.conn || id.serial == FREE {
            return None;
        }
        slot.serial = FREE;
        self.free.push(id.slot);
        if let Some(timer) = slot.timer {
            unlikely();
            slot.timer = None;
            self.timers.cancel(timer);
        }
        Some(&slot.open)
    }

    fn id_at(&self, slot: usize) -> CallId {
        let Slot { serial, open, .. } = &self.slots[slot];
        CallId { conn: open.conn, slot: slot as u32, serial: *serial }
    }

    /// Oldest first.
    pub(super) fn on(&self, conn: ConnId) -> Vec<CallId> {
        let all = (0..self.slots.len()).map(|slot| self.id_at(slot));
        let mut ids: Vec<_> = all.filter(|id| id.serial != FREE && id.conn == conn).collect();
        ids.sort_unstable_by_key(|id| id.serial);
        ids
    }

    #[inline(always)]
    pub(crate) fn are_due_for_a_look(&mut self, cycles: u64) -> bool {
        let is_due = !self.is_empty() && cycles.abs_diff(self.looked_at) >= CYCLES_BETWEEN_LOOKS;
        if is_due {
            self.looked_at = cycles;
        }
        is_due
    }

    /// Stamps new calls, and returns the time.
    pub(super) fn look(&mut self) -> Instant {
        let (now, mut shortest) = (self.clock.now(), Duration::MAX);
        for at in self.new.drain(..) {
            let slot = &mut self.slots[at as usize];
            slot.is_new = false;
            if slot.serial != FREE {
                (slot.stamp, shortest) = (Some(now), shortest.min(slot.open.timeout));
                if !std::mem::replace(&mut slot.is_stamped, true) {
                    self.stamped.push(at);
                }
            }
        }
        let earliest = deadline_after(now, shortest);
        let horizon = self.horizon.map_or(earliest, |horizon| horizon.min(earliest));
        self.horizon = Some(horizon).filter(|horizon| *horizon > now);
        if self.horizon.is_none() {
            self.set_timers();
        }
        now
    }

    fn set_timers(&mut self) {
        for at in self.stamped.drain(..) {
            let slot = &mut self.slots[at as usize];
            slot.is_stamped = false;
            if let Some(stamp) = slot.stamp.take().filter(|_| slot.serial != FREE) {
                slot.timer =
                    Some(self.timers.set(deadline_after(stamp, slot.open.timeout), at.into()));
            }
        }
    }

    pub(super) fn take_overdue(&mut self, now: Instant) -> Option<CallId> {
        self.timers.take_due(now).map(|slot| self.id_at(slot as usize))
    }

    /// No call is due before this.
    pub(super) fn next_deadline(&mut self) -> Option<Instant> {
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
        let it_value = Timespec::try_from(delay).expect("a deadline is at most a century away");
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer and its setting are valid");
    }
}
