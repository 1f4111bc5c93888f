//! The half of an endpoint that other threads can reach.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crossbeam_queue::SegQueue;
use sidelane_polling::Doorbell;

use super::{Commands, Controller, Notice};
use crate::base::{Tally, new_epoll, next_serial};
use crate::config::Settings;
use crate::memory::Account;
use crate::stats::Board;
use crate::transport::{Courier, Errand, Knocks, LargeRings, Local, Privacy, Update};
use crate::{ConnId, Idle, Result};

/// The queues between an endpoint and the control thread.
#[derive(Clone)]
pub(crate) struct Queues {
    pub(crate) commands: Arc<Commands>,
    pub(crate) notices: Arc<SegQueue<Notice>>,
    pub(crate) doorbell: Arc<Doorbell>,
}

impl Queues {
    fn notify(&self, notice: Notice) {
        if self.commands.check_origin().is_ok() {
            self.notices.push(notice);
            self.doorbell.ring();
        }
    }
}

impl Courier for Queues {
    fn run(&self, errand: Errand) {
        self.commands.send(|_| errand());
    }

    fn update(&self, conn: ConnId, update: Update) {
        self.notify(Notice::Update(conn, update));
    }
}

pub(crate) struct EndpointRef {
    pub(crate) local: Arc<Local>,
    pub(crate) queues: Queues,
    /// Whether the endpoint wants to be told the time, so that it need not read the clock.
    pub(crate) wants_ticks: AtomicBool,
    /// Its connections and unanswered requests.
    pub(crate) load: Tally,
    /// Those that have come to any worker of its runtime, as requests and then as connections.
    pub(crate) runtime_clients: OnceLock<Arc<Tally>>,
    pub(crate) board: Arc<Board>,
}

impl EndpointRef {
    pub(crate) fn new(
        settings: Arc<Settings>,
        account: &Account,
        doorbell: Arc<Doorbell>,
        name: Option<&str>,
        commands: Arc<Commands>,
    ) -> Result<Arc<Self>> {
        let pool = &account.pool;
        let epoll = Arc::new(new_epoll([(Local::NO_TRANSPORT, doorbell.as_fd())])?);
        let (id, queues) = (next_serial(), Queues { commands, notices: Arc::default(), doorbell });
        let local = Arc::new(Local {
            id,
            pool: pool.memory(),
            privacy: Privacy::default().into(),
            knocks: Knocks::new()?,
            large_rings: LargeRings::default(),
            numa_node: pool.backing().numa_node,
            epoll,
            may_sleep: (settings.idle != Idle::Spin).into(),
            polls_on: false.into(),
            now_ms: 0.into(),
            courier: Box::new(queues.clone()),
            settings,
        });
        let name = name.map_or_else(|| format!("endpoint-{id}"), str::to_owned);
        let (board, load) = (Arc::new(Board::new(name, account)), Tally::default());
        Ok(Arc::new(Self {
            local,
            queues,
            wants_ticks: false.into(),
            load,
            runtime_clients: OnceLock::new(),
            board,
        }))
    }

    pub(crate) fn runtime_clients(&self) -> &Tally {
        self.runtime_clients.get_or_init(Arc::default)
    }

    pub(crate) fn notify(&self, notice: Notice) {
        self.queues.notify(notice);
    }

    pub(crate) fn command(&self, command: impl FnOnce(&mut Controller) + Send + 'static) {
        self.queues.commands.send(command);
    }

    /// The time in milliseconds, from the clock itself.
    pub(crate) fn now_ms(&self) -> u64 {
        self.queues.commands.realm.now_ms()
    }

    pub(super) fn stamp_time(&self) {
        self.local.now_ms.store(self.now_ms(), Ordering::Relaxed);
    }

    pub(crate) fn start_ticks(&self) {
        if !self.wants_ticks.swap(true, Ordering::Relaxed) {
            self.queues.commands.doorbell.ring();
        }
    }

    /// Has the control thread count or log a rare event, since either may take a lock.
    pub(crate) fn report(&self, report: impl FnOnce(&Board) + Send + 'static) {
        let board = self.board.clone();
        self.command(move |_| report(&board));
    }
}
