//! Sending on a schedule from a handler, and timing each message from when it was due.

use std::os::fd::OwnedFd;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use sidelane::{Context, Error, Idle};

use crate::schedule::{Schedule, check_rate};
use crate::{Clock, Length, Recorder};

/// The most sends in a turn, so that answers are not kept waiting behind a backlog.
const BURST: usize = 32;
/// Answers that can wait for the turn's reading of the clock.
const MAX_UNTIMED: usize = 1024;
/// Going to sleep and waking takes about this long, so a shorter wait is spun.
const SHORTEST_SLEEP_NS: u64 = 10_000;

/// Drives a [`Handler`](sidelane::Handler) at a fixed rate, however slow the answers are.
///
/// Messages are numbered from 0. Each is timed from when it was due, so a stall counts against every
/// message that it delayed. It reads the clock once a turn, and keeps nothing for each message.
/// Dropping it ends the measurement. `examples/own_handler.rs` shows it in use.
#[derive(Debug)]
pub struct OpenLoop {
    rate: f64,
    length: Length,
    clock: Clock,
    recorder: Recorder,
    schedule: Option<Schedule>,
    untimed: Vec<u64>,
    pub(crate) burst: usize,
    alarm: Option<Alarm>,
}

impl OpenLoop {
    /// A loop that sends `rate` messages a second once it is [started](Self::start).
    ///
    /// # Errors
    ///
    /// For a rate outside 0.001 to 10¹⁵.
    pub fn new(recorder: Recorder, rate: f64, length: Length) -> sidelane::Result<Self> {
        check_rate(rate)?;
        let (clock, untimed) = (Clock::new(), Vec::with_capacity(MAX_UNTIMED));
        Ok(Self {
            rate,
            length,
            clock,
            recorder,
            schedule: None,
            untimed,
            burst: BURST,
            alarm: None,
        })
    }

    /// Makes message 0 due now. `idle` is the worker's, from its
    /// [`WorkerReport`](sidelane::WorkerReport): one that may sleep is woken for each message.
    ///
    /// # Errors
    ///
    /// If the host has no timer to give.
    pub fn start(&mut self, cx: &mut Context<'_>, idle: Idle) -> sidelane::Result<()> {
        self.prepare_alarm(cx, idle)?;
        self.schedule = Some(Schedule::new(self.rate, self.length, self.recorder.start()));
        Ok(())
    }

    /// Runs another schedule before the start, whose times are forgotten.
    pub(crate) fn warm_up(
        &mut self,
        cx: &mut Context<'_>,
        idle: Idle,
        (rate, count): (f64, u64),
        within_ns: u64,
    ) -> sidelane::Result<()> {
        self.prepare_alarm(cx, idle)?;
        let now = self.clock.now();
        let schedule = self.schedule.insert(Schedule::new(rate, Length::Count(count), now));
        schedule.gives_up_at = now + within_ns;
        Ok(())
    }

    fn prepare_alarm(&mut self, cx: &mut Context<'_>, idle: Idle) -> sidelane::Result<()> {
        self.untimed.clear();
        if idle != Idle::Spin && self.alarm.is_none() {
            self.alarm = Some(Alarm::new(cx, idle)?);
        }
        Ok(())
    }

    /// Call this from [`Handler::turn`](sidelane::Handler::turn), and return its result. It offers
    /// `send` the number of each message that is due. If `send` returns `false`, as it should when
    /// the connection is full, that message is offered again next turn.
    #[inline(always)]
    pub fn turn(&mut self, mut send: impl FnMut(u64) -> bool) -> usize {
        let Some(schedule) = &mut self.schedule else { return 0 };
        let now = self.clock.now();
        let mut work = 0;
        while now >= schedule.next_due_at && work < self.burst && send(schedule.sent) {
            schedule.note_sent(now);
            work += 1;
        }
        if now >= schedule.gives_up_at {
            schedule.give_up();
        }
        if work == 0 {
            work = usize::from(self.alarm.as_mut().is_some_and(|alarm| !alarm.set(schedule, now)));
        }
        if !self.untimed.is_empty() {
            self.time_answers(now);
        }
        work
    }

    /// Notes that the message with this number has been answered. Call it once for each.
    #[inline(always)]
    pub fn complete(&mut self, number: u64) {
        self.untimed.push(number);
        // The last that is awaited holds no other up by reading the clock.
        let is_last = self.schedule.as_ref().is_some_and(|plan| number + 1 == plan.sent);
        if is_last || self.untimed.len() == MAX_UNTIMED {
            self.time_answers(self.clock.now());
        }
    }

    /// Whether every message has been answered, or the time to catch up has passed. That is a
    /// second and a tenth of the run's length after its end.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.schedule.as_ref().is_some_and(|plan| plan.is_settled() || plan.has_given_up())
    }

    fn time_answers(&mut self, now: u64) {
        let Some(schedule) = &mut self.schedule else { return self.untimed.clear() };
        for number in self.untimed.drain(..) {
            self.recorder.record(schedule.note_completed(number, now), now);
        }
    }

    /// Whether nothing is left to send or to wait for.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.schedule.as_ref().is_some_and(Schedule::is_settled)
    }

    pub(crate) fn cut_short(&mut self) {
        self.schedule.iter_mut().for_each(|schedule| schedule.cut_short(self.clock.now()));
    }

    /// Makes the run last until now, when its last message is known to have arrived.
    pub(crate) fn extend_to_now(&mut self) {
        let now = self.clock.now();
        self.recorder.extend_to(now);
        if let Some(schedule) = self.schedule.as_mut().filter(|plan| now >= plan.gives_up_at) {
            schedule.give_up();
        }
    }

    /// Keeps a worker that has no more to send from being woken.
    pub(crate) fn silence(&mut self) {
        self.alarm.iter_mut().for_each(|alarm| alarm.ring_at(u64::MAX, 0));
    }
}

impl Drop for OpenLoop {
    fn drop(&mut self) {
        if !self.untimed.is_empty() {
            self.time_answers(self.clock.now());
        }
        self.recorder.summary.is_interrupted = !self.is_over();
        self.cut_short();
        if let Some(schedule) = &self.schedule {
            self.recorder.extend_to(schedule.ends_at);
            self.recorder.summary.rate = Some(schedule.verdict());
        }
    }
}

/// Wakes a sleeping worker. The runtime's own timers may be a millisecond late, which would be
/// counted against the message.
#[derive(Debug)]
struct Alarm {
    timer: OwnedFd,
    set_for: u64,
    /// An adaptive worker spins for its answer, and a system call would make it see that late.
    spins_first: bool,
}

impl Alarm {
    fn new(cx: &mut Context<'_>, idle: Idle) -> sidelane::Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(|cause| Error::Host(format!("cannot create a timer: {cause}")))?;
        cx.watch(&timer)?;
        Ok(Self { timer, set_for: u64::MAX, spins_first: idle == Idle::Adaptive })
    }

    /// Says whether the worker may sleep.
    fn set(&mut self, schedule: &Schedule, now: u64) -> bool {
        // A message that is overdue was refused, and room for it comes as an event.
        let next = if schedule.next_due_at > now { schedule.next_due_at } else { u64::MAX };
        let wake_at = next.min(schedule.gives_up_at);
        let expects_answer = self.spins_first
            && schedule.completed < schedule.sent
            && now < schedule.due_at(schedule.sent - 1) + 10 * SHORTEST_SLEEP_NS;
        if wake_at - now < SHORTEST_SLEEP_NS || expects_answer {
            return false;
        }
        if wake_at != self.set_for {
            self.ring_at(wake_at, now);
        }
        true
    }

    /// Setting the timer also clears its last expiry, so it is never read.
    fn ring_at(&mut self, wake_at: u64, now: u64) {
        self.set_for = wake_at;
        let time = |ns: u64| Timespec {
            tv_sec: (ns / 1_000_000_000) as i64,
            tv_nsec: (ns % 1_000_000_000) as i64,
        };
        let delay = if wake_at == u64::MAX { 0 } else { wake_at - now };
        let setting = Itimerspec { it_interval: time(0), it_value: time(delay) };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the timer and its setting are valid");
    }
}
