//! The active side of every workload: a warm-up and then the run, each ended by a tally.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sidelane::{
    CloseReason, ConnId, ConnectOptions, Context, Error, Event, Handler, Hello, Idle, Outcome,
    RemoteWindow, WorkerReport,
};

use crate::clock::nanos;
use crate::payload::{Pattern, Target};
use crate::protocol::{read_tally, send_payload, write_payload};
use crate::{Clock, Failure, Length, Mode, Op, Placement, Recorder, Workload};

/// The warm-up ends at whichever comes first, and is never longer than the run.
const WARM_UP_TIME: Duration = Duration::from_millis(100);
const WARM_UP_COUNT: u64 = 100_000;
/// A stream looks at the clock and polls after this many messages or bytes.
const BURST: usize = 256;
const BURST_BYTES: usize = 1 << 20;

/// What the measuring thread hands back.
pub(crate) struct Measurement {
    pub(crate) messages: u64,
    pub(crate) errors: u64,
    pub(crate) elapsed_ns: u64,
    pub(crate) round_trips: Recorder,
    pub(crate) server: Placement,
}

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) address: String,
    pub(crate) workload: Workload,
    pub(crate) length: Length,
    pub(crate) clock: Clock,
    /// Counts what was begun, for a watcher on another thread.
    pub(crate) progress: Arc<AtomicU64>,
    pub(crate) result: mpsc::Sender<Result<Measurement, Failure>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Running,
    Tallying,
    Over,
}

pub(crate) struct Client {
    job: Job,
    pattern: Pattern,
    idle: Idle,
    conn: Option<ConnId>,
    server: Option<Placement>,
    server_window: Option<RemoteWindow>,
    notifies: bool,
    target: Option<Target>,
    /// Whether the server's writes have to be looked for.
    is_watching: bool,

    phase: Phase,
    is_warm: bool,
    /// Waiting for `Writable` or `PoolReady`.
    is_blocked: bool,
    issued: u64,
    completed: u64,
    /// This spell began after payload `first`, and ends with payload `last` or at `ends_at`.
    first: u64,
    last: u64,
    started_at: u64,
    ends_at: u64,
    completed_at: u64,
    errors: u64,
    round_trips: Recorder,
}

impl Client {
    pub(crate) fn new(job: Job, worker: &WorkerReport) -> Self {
        Self {
            pattern: job.workload.pattern(),
            job,
            idle: worker.idle,
            conn: None,
            server: None,
            server_window: None,
            notifies: false,
            target: None,
            is_watching: false,
            phase: Phase::Connecting,
            is_warm: false,
            is_blocked: false,
            issued: 0,
            completed: 0,
            first: 0,
            last: 0,
            started_at: 0,
            ends_at: 0,
            completed_at: 0,
            errors: 0,
            round_trips: Recorder::new(),
        }
    }

    fn begin_spell(&mut self) {
        let (mut count, mut time) = match self.job.length {
            Length::Count(count) => (count, Duration::MAX),
            Length::Time(time) => (u64::MAX, time),
        };
        if !self.is_warm {
            (count, time) = (count.min(WARM_UP_COUNT), time.min(WARM_UP_TIME));
        }
        self.round_trips.0.reset();
        (self.phase, self.first, self.last) =
            (Phase::Running, self.issued, self.issued.saturating_add(count));
        self.started_at = self.job.clock.now();
        (self.completed_at, self.ends_at) =
            (self.started_at, self.started_at.saturating_add(nanos(time)));
    }

    /// Begins one more operation, and says whether it could.
    #[inline(always)]
    fn issue(&mut self, cx: &mut Context<'_>, conn: ConnId) -> bool {
        let outcome = match self.job.workload.op {
            Op::Send => send_payload(cx, conn, self.pattern, self.issued + 1),
            _ => self.issue_one_sided(cx, self.issued + 1),
        };
        match outcome {
            Ok(()) => self.issued += 1,
            Err(error) => self.refused(cx, error),
        }
        !self.is_blocked
    }

    fn issue_one_sided(&mut self, cx: &mut Context<'_>, sequence: u64) -> sidelane::Result<()> {
        let (workload, window) =
            (&self.job.workload, self.server_window.as_ref().ok_or(Error::Revoked)?);
        let slot = (sequence % workload.slots() as u64) as usize;
        match workload.op {
            Op::Write => write_payload(cx, (window, slot), self.pattern, sequence, self.notifies),
            Op::Read => {
                // Whatever the buffer held before must not pass for the answer.
                let mut buf = cx.alloc(workload.size)?;
                self.pattern.fill(&mut buf, 0);
                Ok(cx.read(window, slot * workload.size, buf, sequence)?)
            }
            _ if workload.verify && sequence.is_multiple_of(2) => {
                cx.compare_swap(window, 0, sequence - 1, sequence, sequence)
            }
            _ => cx.fetch_add(window, 0, 1, sequence),
        }
    }

    #[cold]
    fn refused(&mut self, cx: &mut Context<'_>, error: Error) {
        self.is_blocked = true;
        // A close brings its own reason.
        if !matches!(error, Error::Full | Error::PoolEmpty | Error::Closed) {
            self.end(cx, Err(error.into()));
        }
    }

    #[inline(always)]
    fn complete(&mut self, cx: &mut Context<'_>, is_right: bool) {
        self.errors += u64::from(!is_right);
        self.completed += 1;
        if let (Mode::Latency, Some(conn)) = (self.job.workload.mode, self.conn) {
            if self.issued < self.last {
                self.issue(cx, conn);
            }
            // Read while the next message is on its way, which keeps it off the path.
            let now = self.job.clock.now();
            self.round_trips.record(now.saturating_sub(self.completed_at));
            self.completed_at = now;
            self.note_time(now);
        }
    }

    #[inline(always)]
    fn note_time(&mut self, now: u64) {
        self.job.progress.store(self.issued, Ordering::Relaxed);
        if now >= self.ends_at {
            self.last = self.issued.max(self.first + 1);
        }
    }

    /// Issues what may be issued, and asks for the tally when all has completed.
    #[inline(never)]
    fn advance(&mut self, cx: &mut Context<'_>, conn: ConnId) -> usize {
        let Workload { mode, op, size, .. } = self.job.workload;
        let (before, is_unanswered) = (self.issued, (mode, op) == (Mode::Stream, Op::Send));
        let depth = if is_unanswered {
            (BURST_BYTES / size.max(1)).clamp(1, BURST)
        } else {
            self.job.workload.depth()
        };
        let until = self.last.min(self.completed + depth as u64);
        while self.issued < until && self.issue(cx, conn) {}
        if is_unanswered {
            self.completed = self.issued;
        }
        if mode == Mode::Stream && self.issued > before {
            self.note_time(self.job.clock.now());
        }
        if self.completed == self.last {
            match cx.send_with_header(conn, &self.last.to_le_bytes(), &[]) {
                Ok(()) => self.phase = Phase::Tallying,
                Err(error) => self.refused(cx, error),
            }
        }
        (self.issued - before) as usize
    }

    #[cold]
    fn on_tally(&mut self, cx: &mut Context<'_>, server_errors: u64) {
        if !std::mem::replace(&mut self.is_warm, true) {
            return self.begin_spell();
        }
        // A stream has arrived only when the server says so.
        let ended_at = if self.job.workload.mode == Mode::Stream {
            self.job.clock.now()
        } else {
            self.completed_at
        };
        let measurement = self.server.take().map(|server| Measurement {
            messages: self.last - self.first,
            errors: self.errors.saturating_add(server_errors),
            elapsed_ns: ended_at.saturating_sub(self.started_at),
            round_trips: self.round_trips.clone(),
            server,
        });
        self.end(cx, measurement.ok_or(Failure::NotABenchServer));
    }

    #[cold]
    fn end(&mut self, cx: &mut Context<'_>, result: Result<Measurement, Failure>) {
        if std::mem::replace(&mut self.phase, Phase::Over) != Phase::Over {
            let _ = self.job.result.send(result);
            cx.stop();
        }
    }

    #[inline(never)]
    fn other_event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        let workload = self.job.workload;
        match event {
            Event::Done { token, result: Ok(outcome), .. } => match outcome {
                Outcome::Read(buf) => {
                    let is_right = self.pattern.holds(&buf, token % workload.slots() as u64 + 1);
                    drop(buf);
                    self.complete(cx, is_right);
                }
                Outcome::Previous(value) => self.complete(cx, value == token - 1),
                _ if workload.mode == Mode::Stream && !workload.verify => self.complete(cx, true),
                _ => {}
            },
            Event::Done { result: Err(error), .. } if error != Error::Interrupted => {
                self.end(cx, Err(error.into()))
            }
            Event::Notified { notice, .. } => {
                let sequence = self.completed + 1;
                let is_right = self.target.as_mut().is_some_and(|target| target.holds(0, sequence));
                self.complete(cx, is_right && notice == sequence as u32);
            }
            Event::Writable { .. } | Event::PoolReady => self.is_blocked = false,
            Event::Connected { conn, window, .. } => {
                self.server = cx.peer(conn).and_then(|peer| Placement::decode(&peer.data));
                let Some(server) = &self.server else {
                    return self.end(cx, Err(Failure::NotABenchServer));
                };
                (self.server_window, self.notifies) =
                    (window, workload.notifies(server.idle != "spin"));
                self.is_watching =
                    self.target.is_some() && !workload.notifies(self.idle != Idle::Spin);
                self.begin_spell();
            }
            Event::Closed { reason, .. } => {
                let failure = match (reason, self.job.address.clone()) {
                    (CloseReason::Rejected { data, .. }, _) => Failure::Rejected(
                        String::from_utf8_lossy(&data).replace(char::is_control, "?"),
                    ),
                    (reason, address) if self.phase == Phase::Connecting => {
                        Failure::Connect { address, reason }
                    }
                    (reason, address) => Failure::Closed { address, reason },
                };
                self.end(cx, Err(failure));
            }
            _ => {}
        }
    }
}

impl Handler for Client {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        let workload = self.job.workload;
        if let Err(error @ Error::TooLarge { .. }) = cx.alloc(workload.size) {
            return Err(Error::Invalid(format!("size: {error}")));
        }
        let mut hello = Hello::new().data(&workload.encode(self.idle));
        if (workload.op, workload.mode) == (Op::Write, Mode::Latency) {
            hello = hello.window(&self.target.insert(Target::new(self.pattern, 1)?).window);
        }
        self.conn = Some(cx.connect_with(&self.job.address, &ConnectOptions::new().hello(hello))?);
        Ok(())
    }

    #[inline(always)]
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        let Event::Message(message) = event else { return self.other_event(cx, event) };
        if message.header().is_empty() {
            let is_right = self.job.workload.op != Op::Send
                || self.pattern.holds(&message, self.completed + 1);
            self.complete(cx, is_right);
        } else {
            self.on_tally(cx, read_tally(message.header()));
        }
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let (Phase::Running, Some(conn)) = (self.phase, self.conn) else { return 0 };
        if self.is_watching
            && self.target.as_mut().is_some_and(|target| target.holds(0, self.completed + 1))
        {
            self.complete(cx, true);
            return 1;
        }
        let is_awaiting_answer =
            self.job.workload.mode == Mode::Latency && self.issued > self.completed;
        if self.is_blocked || is_awaiting_answer { 0 } else { self.advance(cx, conn) }
    }
}
