//! One worker's turn: its endpoint, its mailbox, its timers and its handler's own work.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use sidelane_polling::{Inbox, Seat, Work, mailbox};

use super::context::{Context, WorkerData};
use super::placement::Placement;
use super::{Handler, WorkerReport};
use crate::base::Tally;
use crate::base::timers::Timers;
use crate::control::{Control, EndpointRef, Notice, RuntimeDrain};
use crate::stats::Stats;
use crate::topics::Exchange;
use crate::{Clock, Endpoint, ListenOptions, Listener, Mailbox, Pages, Policy, Result, Stopper};

/// Items of mail, or timers, in one turn. More would keep messages waiting longer.
const BATCH: usize = 64;
/// A worker with timers reads the clock once in this many turns, and after each sleep. Fewer would make
/// timers more punctual, and every turn slower.
const TURNS_PER_CLOCK_READ: u32 = 16;
/// How often a sleeping worker looks at a clock that is moved by hand.
const MANUAL_CLOCK_NAP: Duration = Duration::from_millis(1);

/// What a runtime's workers know of each other.
pub(crate) struct Siblings {
    pub(super) endpoints: Box<[OnceLock<Arc<EndpointRef>>]>,
    clients: Arc<Tally>,
    topics: Arc<Exchange>,
    clock: Clock,
    pub(super) control: Arc<Control>,
}

impl Siblings {
    pub(crate) fn new(workers: &[Placement], clock: Clock, control: Arc<Control>) -> Arc<Self> {
        let endpoints = workers.iter().map(|_| OnceLock::new()).collect();
        let pools = Vec::from_iter(workers.iter().map(|worker| worker.settings.pool_size));
        let topics = Exchange::new(&pools);
        Arc::new(Self { endpoints, clients: Arc::default(), topics, clock, control })
    }

    pub(crate) fn seat(&self, index: usize, endpoint: &mut Endpoint) {
        endpoint.topics.worker = self.topics.seat(index, &endpoint.shared().queues.doorbell);
        endpoint.shared().runtime_clients.get_or_init(|| self.clients.clone());
        self.endpoints[index].get_or_init(|| endpoint.shared().clone());
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Arc<EndpointRef>> {
        self.endpoints.iter().filter_map(OnceLock::get)
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats::of(self.endpoints().map(|endpoint| &endpoint.board))
    }

    pub(crate) fn listen(&self, address: &str, options: &ListenOptions) -> Result<Listener> {
        Listener::open(&Vec::from_iter(self.endpoints().cloned()), address, options)
    }

    /// The addresses are given up first, however busy a worker is. So every request that will ever
    /// come is counted before any worker asks whether it is done.
    pub(crate) fn drain(&self, within: Duration, stopper: Stopper) {
        let ids = Vec::from_iter(self.endpoints().map(|endpoint| endpoint.local.id));
        let _ = self
            .control
            .commands
            .ask(|controller| ids.into_iter().for_each(|id| controller.stop_listening(id)));
        let doorbells = self.endpoints().map(|endpoint| endpoint.queues.doorbell.clone()).collect();
        let drain = Arc::new(RuntimeDrain { doorbells, stopper });
        self.endpoints().for_each(|endpoint| endpoint.notify(Notice::Drain(within, drain.clone())));
    }
}

pub(crate) struct Worker<H, M> {
    application: Application<H>,
    pub(crate) endpoint: Endpoint,
    inbox: Inbox<M>,
    turns_until_clock: u32,
}

/// The handler, and what its context has besides the endpoint.
struct Application<H> {
    handler: H,
    local: WorkerData,
}

impl<H> Application<H> {
    #[inline(always)]
    fn with<'a>(&'a mut self, endpoint: &'a mut Endpoint) -> (&'a mut H, Context<'a>) {
        (&mut self.handler, Context { endpoint, local: &mut self.local })
    }
}

impl<H: Handler<M>, M> Worker<H, M> {
    pub(crate) fn start(
        placement: &Placement,
        seat: Seat,
        siblings: Arc<Siblings>,
        build: impl FnOnce(&WorkerReport) -> H,
    ) -> Result<(Self, (WorkerReport, Mailbox<M>))> {
        let clock = siblings.clock.clone();
        let (mut endpoint, report) =
            seat_endpoint(placement, &seat, &siblings.control, clock.clone())?;
        siblings.seat(seat.index, &mut endpoint);
        endpoint.shared().local.polls_on.store(true, Ordering::Relaxed);
        let (mailbox, inbox) = mailbox(placement.settings.mailbox, seat.doorbell.into());
        let mut local = WorkerData {
            index: seat.index,
            timers: Timers::default(),
            clock,
            stopper: seat.stopper,
            siblings,
        };
        let mut handler = build(&report);
        handler.start(&mut Context { endpoint: &mut endpoint, local: &mut local })?;
        let application = Application { handler, local };
        Ok((Self { application, endpoint, inbox, turns_until_clock: 0 }, (report, mailbox)))
    }

    pub(crate) fn parts(&mut self) -> (&mut H, Context<'_>) {
        self.application.with(&mut self.endpoint)
    }

    /// When its next timer or call is due. Its next turn reads the clock.
    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        self.turns_until_clock = 0;
        self.application
            .local
            .timers
            .next_deadline()
            .into_iter()
            .chain(self.endpoint.calls.next_deadline())
            .min()
    }

    /// Adds what was done after the poll to a turn's `work`.
    #[inline(always)]
    fn count(&mut self, done: usize, work: &mut usize) {
        if done > 0 {
            self.endpoint.connections.timing.note_work();
            *work += done;
        }
    }

    fn read_mail(&mut self, most: usize) -> usize {
        let (handler, mut cx) = self.application.with(&mut self.endpoint);
        std::iter::from_fn(|| self.inbox.take())
            .take(most)
            .map(|mail| handler.mail(&mut cx, mail))
            .count()
    }

    fn fire_timers(&mut self) -> usize {
        if let Some(left) = self.turns_until_clock.checked_sub(1) {
            self.turns_until_clock = left;
            return 0;
        }
        self.turns_until_clock = TURNS_PER_CLOCK_READ - 1;
        let now = self.application.local.clock.now();
        for fired in 0..BATCH {
            let Some(token) = self.application.local.timers.take_due(now) else { return fired };
            let (handler, mut cx) = self.parts();
            handler.timer(&mut cx, token);
        }
        BATCH
    }
}

impl<H: Handler<M>, M> Work for Worker<H, M> {
    #[inline(always)]
    fn turn(&mut self) -> usize {
        let mut work = self.endpoint.poll_inline(
            #[inline(always)]
            |endpoint, event| {
                let (handler, mut cx) = self.application.with(endpoint);
                handler.event(&mut cx, event);
            },
        );
        if !self.inbox.is_empty() {
            let items = self.read_mail(BATCH);
            self.count(items, &mut work);
        }
        if !self.application.local.timers.is_empty() {
            let fired = self.fire_timers();
            self.count(fired, &mut work);
        }
        let (handler, mut cx) = self.parts();
        let done = handler.turn(&mut cx);
        self.count(done, &mut work);
        work
    }

    fn sleep(&mut self) {
        let WorkerData { timers, clock, .. } = &mut self.application.local;
        let timeout = timers.next_deadline().map(|deadline| {
            match deadline.saturating_duration_since(clock.now()) {
                left if clock.is_manual() => left.min(MANUAL_CLOCK_NAP),
                left => left,
            }
        });
        self.turns_until_clock = 0;
        self.endpoint.wait(timeout);
    }

    fn stop(&mut self) {
        self.inbox.close();
        self.read_mail(usize::MAX);
        let (handler, mut cx) = self.parts();
        handler.stop(&mut cx);
        // What other workers have published goes before the connections close.
        self.endpoint.topics.take_last_news(&mut self.endpoint.connections);
    }
}

/// Makes a worker's endpoint on the worker's own thread, and says what it got of its wishes.
pub(crate) fn seat_endpoint(
    placement: &Placement,
    seat: &Seat,
    control: &Arc<Control>,
    clock: Clock,
) -> Result<(Endpoint, WorkerReport)> {
    let (name, doorbell) = (&placement.plan.name, seat.doorbell.clone());
    let endpoint = Endpoint::assemble(
        placement.settings.clone(),
        Some(name),
        doorbell,
        control.clone(),
        clock,
    )?;
    control.keep_pinned(name, seat);
    let (settings, pool) = (&placement.settings, endpoint.backing());
    let unpinned = match &seat.pin {
        Some(Err(cause)) => format!("it is not pinned: {cause}"),
        _ => "it is not pinned, for lack of an allowed core".to_owned(),
    };
    let shortfalls = [
        (settings.pinning, seat.core.is_none(), &unpinned[..]),
        (
            settings.hugepages,
            pool.pages == Pages::Ordinary,
            "its pool is on ordinary pages; reserve hugepages with vm.nr_hugepages",
        ),
        (settings.numa, pool.numa_node.is_none(), "its pool is not known to be on its NUMA node"),
    ];
    let missed = shortfalls
        .into_iter()
        .filter(|(policy, is_missed, _)| *policy != Policy::Off && *is_missed);
    let warnings = placement
        .warnings
        .iter()
        .cloned()
        .chain(missed.map(|(.., text)| text.to_owned()))
        .collect();
    let (index, name, core, idle) = (seat.index, name.clone(), seat.core, settings.idle);
    Ok((endpoint, WorkerReport { index, name, core, idle, pool, warnings }))
}
