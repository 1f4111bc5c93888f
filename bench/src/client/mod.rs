//! The active side of every workload. It connects, warms up and measures, and ends each of the two
//! spells with a tally. Each kind of run has a driver of its own, so that none pays for another's
//! options.

mod dialler;
mod driver;
mod lanes;
mod paced;
mod ping_pong;
mod pipeline;
mod stream;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use dialler::Dialler;
use driver::{Driver, Spell, Stint};
use lanes::Lanes;
use paced::Paced;
use ping_pong::PingPong;
use pipeline::Pipeline;
use sidelane::{
    CloseReason, Config, ConnId, Context, Error, Event, Fallback, Handler, Idle, Peer,
    RemoteWindow, Runtime, Transport,
};
use stream::Stream;

use crate::protocol::{decode_worker, read_tally};
use crate::workload::setting;
use crate::{Failure, Mode, OpenLoop, Placement, Recorder, Workload};

/// Connections that were just used are polled as busy ones for a while. So a run with several
/// rests after its warm-up, for this long and a little more for each.
const REST: Duration = Duration::from_millis(50);
const REST_FOR_EACH: Duration = Duration::from_micros(100);

pub(crate) struct Job {
    pub(crate) address: String,
    pub(crate) workload: Workload,
    /// Counts the open connections, for a watcher on another thread.
    pub(crate) connected: Arc<AtomicUsize>,
    pub(crate) result: mpsc::Sender<Result<Tally, Failure>>,
}

/// What the client knows of a run, besides what it recorded.
pub(crate) struct Tally {
    pub(crate) errors: u64,
    pub(crate) server: Placement,
    pub(crate) routes: Routes,
    /// Whether the server has accounted for everything.
    pub(crate) is_confirmed: bool,
}

/// What a run's connections are on, and what kept `auto://` from something better.
#[derive(Default)]
pub(crate) struct Routes {
    pub(crate) transports: Vec<Transport>,
    pub(crate) obstacles: Vec<Fallback>,
}

impl Routes {
    fn note(&mut self, peer: &Peer) {
        if !self.transports.contains(&peer.transport) {
            self.transports.push(peer.transport);
        }
        for fallback in peer.fallbacks.iter().filter(|fallback| !fallback.is_expected()) {
            if self.obstacles.iter().all(|known| known.transport != fallback.transport) {
                self.obstacles.push(fallback.clone());
            }
        }
    }
}

/// Mail that asks the client to finish what is in flight, and to report.
pub(crate) struct CutShort;

/// Starts the client on the one worker that `config` describes.
pub(crate) fn start(
    config: &Config,
    job: Job,
    recorder: Recorder,
) -> sidelane::Result<Runtime<CutShort>> {
    let workload = job.workload;
    if let Some(rate) = workload.rate {
        let open_loop = OpenLoop::new(recorder, rate, workload.length)?;
        return start_with(config, job, move |idle| Paced::new(open_loop, &workload, idle));
    }
    let stint = Stint::new(&workload, recorder);
    match (workload.mode, workload.connections, workload.in_flight.unwrap_or(1)) {
        (Mode::Stream, ..) => start_with(config, job, move |_| Stream::new(stint, &workload)),
        (Mode::Latency, 1, 1) => start_with(config, job, move |_| PingPong::new(stint)),
        (Mode::Latency, _, most) => start_with(config, job, move |_| Pipeline::new(stint, most)),
    }
}

fn start_with<D: Driver>(
    config: &Config,
    job: Job,
    driver: impl FnOnce(Idle) -> D + Send + 'static,
) -> sidelane::Result<Runtime<CutShort>> {
    let pending_requests = setting(config, "limits.pending_requests");
    // The worker takes the job, so that the channel closes if it panics.
    let parts = Mutex::new(Some((job, driver)));
    Runtime::start(config, move |worker| {
        let parts = parts.lock().ok().and_then(|mut parts| parts.take());
        let (job, driver) = parts.expect("a run has one worker");
        Client {
            driver: driver(worker.idle),
            lanes: Lanes::new(&job.workload, job.workload.terms(worker.idle)),
            phase: Phase::Connecting,
            spell: Spell::WarmUp,
            dialler: Dialler::new(job.address.clone(), &job.workload, pending_requests),
            server: None,
            routes: Routes::default(),
            job,
        }
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Running,
    /// The lanes before `next` have been asked, and `awaited` of them have yet to answer.
    Tallying {
        next: usize,
        awaited: usize,
    },
    Resting,
    Over,
}

struct Client<D> {
    driver: D,
    lanes: Lanes,
    phase: Phase,
    spell: Spell,
    dialler: Dialler,
    server: Option<Placement>,
    routes: Routes,
    job: Job,
}

impl<D: Driver> Client<D> {
    fn on_connected(&mut self, cx: &mut Context<'_>, conn: ConnId, window: Option<RemoteWindow>) {
        cx.peer(conn).inspect(|peer| self.routes.note(peer));
        self.server = cx.peer(conn).and_then(|peer| decode_worker(&peer.data));
        let Some(server) = &self.server else { return self.end(cx, Err(Failure::NotABenchServer)) };
        self.lanes.notifies = self.lanes.terms.notifies(server.idle != "spin");
        if let Some(lane) = self.lanes.of(conn) {
            lane.server_window = window;
        }
        self.dialler.connected += 1;
        self.job.connected.store(self.dialler.connected, Ordering::Relaxed);
        if self.dialler.is_done() {
            self.begin(cx, Spell::WarmUp);
        } else if let Err(error) = self.dialler.dial(cx, &mut self.lanes) {
            self.end(cx, Err(error.into()));
        }
    }

    fn begin(&mut self, cx: &mut Context<'_>, spell: Spell) {
        if self.phase != Phase::Over {
            (self.phase, self.spell) = (Phase::Running, spell);
            if let Err(error) = self.driver.begin(cx, &self.lanes, spell) {
                self.end(cx, Err(error.into()));
            }
        }
    }

    /// Asks for the tally of each lane that has been used since its last, and moves on when all
    /// have answered.
    #[cold]
    fn tally(&mut self, cx: &mut Context<'_>) -> usize {
        let Phase::Tallying { next, awaited } = &mut self.phase else { return 0 };
        while let Some(lane) = self.lanes.all.get_mut(*next) {
            if self.lanes.is_blocked {
                return 0;
            } else if lane.tallied < lane.issued {
                if let Err(error) = cx.send_with_header(lane.conn, &lane.issued.to_le_bytes(), &[])
                {
                    self.lanes.refused(cx, error);
                    return 0;
                }
                (lane.tallied, *awaited) = (lane.issued, *awaited + 1);
            }
            *next += 1;
        }
        if *awaited > 0 {
            return 0;
        }
        match (self.spell, self.dialler.connected as u32) {
            (Spell::Measured, _) => self.report(cx, true),
            (Spell::WarmUp, 1) => self.begin(cx, Spell::Measured),
            (Spell::WarmUp, connections) => {
                self.phase = Phase::Resting;
                cx.set_timer(REST + REST_FOR_EACH * connections, 0);
            }
        }
        1
    }

    #[cold]
    fn on_tally(&mut self, conn: ConnId, server_errors: u64) {
        if let (Phase::Tallying { awaited, .. }, Some(lane)) =
            (&mut self.phase, self.lanes.of(conn))
        {
            (lane.server_errors, *awaited) = (server_errors, awaited.saturating_sub(1));
        }
    }

    fn report(&mut self, cx: &mut Context<'_>, is_confirmed: bool) {
        self.driver.on_tally();
        let by_server = self.lanes.all.iter().map(|lane| lane.server_errors);
        let errors = by_server.fold(self.lanes.errors, u64::saturating_add);
        let routes = std::mem::take(&mut self.routes);
        let tally = self.server.take().map(|server| Tally { errors, server, routes, is_confirmed });
        self.end(cx, tally.ok_or(Failure::NotABenchServer));
    }

    #[cold]
    fn end(&mut self, cx: &mut Context<'_>, result: Result<Tally, Failure>) {
        if std::mem::replace(&mut self.phase, Phase::Over) != Phase::Over {
            let _ = self.job.result.send(result);
            cx.stop();
        }
    }

    fn failure(&self, reason: CloseReason) -> Failure {
        match (reason, self.dialler.address()) {
            (CloseReason::Rejected { data, .. }, _) => {
                Failure::Rejected(String::from_utf8_lossy(&data).replace(char::is_control, "?"))
            }
            (reason, address) if self.phase == Phase::Connecting => {
                Failure::Connect { address, reason }
            }
            (reason, address) => Failure::Closed { address, reason },
        }
    }

    #[inline(never)]
    fn other_event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Notified { conn, notice, .. } => {
                if let Some(number) = self.lanes.take_notice(conn, notice) {
                    self.driver.on_answer(cx, &mut self.lanes, number);
                }
            }
            Event::Done { result: Err(error), .. } if error != Error::Interrupted => {
                self.end(cx, Err(error.into()))
            }
            Event::Writable { .. } | Event::PoolReady => self.lanes.is_blocked = false,
            Event::Connected { conn, window, .. } => self.on_connected(cx, conn, window),
            Event::Closed { reason, .. } => self.end(cx, Err(self.failure(reason))),
            _ => {}
        }
    }
}

impl<D: Driver> Handler<CutShort> for Client<D> {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        if let Err(error @ Error::TooLarge { .. }) = cx.alloc(self.job.workload.size) {
            return Err(Error::Invalid(format!("size: {error}")));
        }
        self.dialler.dial(cx, &mut self.lanes)
    }

    #[inline(always)]
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Message(message) => match message.header() {
                [] => self.driver.on_message(cx, &mut self.lanes, &message),
                tally => self.on_tally(message.conn(), read_tally(tally)),
            },
            Event::Response { result: Ok(message), .. } => {
                self.driver.on_response(cx, &mut self.lanes, &message);
            }
            Event::Done { conn, token, result: Ok(outcome), .. } => {
                if let Some(number) = self.lanes.take_outcome(conn, token, outcome) {
                    self.driver.on_answer(cx, &mut self.lanes, number);
                }
            }
            other => self.other_event(cx, other),
        }
    }

    #[inline(always)]
    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        if !matches!(self.phase, Phase::Running) {
            return self.tally(cx);
        }
        let mut answers = 0;
        if let Some(number) = self.lanes.take_watched_write() {
            self.driver.on_answer(cx, &mut self.lanes, number);
            answers = 1;
        }
        match self.driver.turn(cx, &mut self.lanes) {
            ControlFlow::Continue(work) => answers + work,
            ControlFlow::Break(()) => {
                self.phase = Phase::Tallying { next: 0, awaited: 0 };
                1
            }
        }
    }

    fn timer(&mut self, cx: &mut Context<'_>, _: u64) {
        self.begin(cx, Spell::Measured);
    }

    fn mail(&mut self, cx: &mut Context<'_>, _: CutShort) {
        match self.spell {
            Spell::WarmUp => self.end(cx, Err(Failure::Interrupted)),
            Spell::Measured => self.driver.cut_short(&self.lanes),
        }
    }

    fn stop(&mut self, cx: &mut Context<'_>) {
        match (self.lanes.failure.take(), self.phase, self.spell) {
            (Some(error), ..) => self.end(cx, Err(error.into())),
            (None, Phase::Over, _) | (None, _, Spell::WarmUp) => {}
            (None, _, Spell::Measured) => {
                self.report(cx, false);
                // A graceful close would wait for the same silent server.
                cx.connections().collect::<Vec<_>>().into_iter().for_each(|conn| cx.abort(conn));
            }
        }
    }
}
