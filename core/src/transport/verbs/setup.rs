//! Listening and dialling through the RDMA connection manager, whose events all come on one channel.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use rustix::event::epoll::EventFlags;

use super::Link;
use super::acceptor::Acceptor;
use super::card::CardQueue;
use super::channel::Channel;
use super::cm::{CmEvent, CmId, EventChannel};
use super::hotplug::Hotplug;
use super::presence::survey;
use super::sys::rdma_cm_event_type::RDMA_CM_EVENT_DEVICE_REMOVAL as DEVICE_REMOVAL;
use crate::base::Watched;
use crate::config::Settings;
use crate::transport::{self, Local, Offer, Target};
use crate::{CloseReason, Error, Result, Window};

const SYSFS: &str = "/sys/class/infiniband";
const DEVICE_NODES: &str = "/dev/infiniband";

/// The NUMA node of the first card that has one.
pub(crate) fn card_numa_node() -> Option<usize> {
    let mut cards: Vec<_> = fs::read_dir(SYSFS).ok()?.flatten().map(|card| card.path()).collect();
    cards.sort();
    cards.iter().find_map(|card| {
        fs::read_to_string(card.join("device/numa_node")).ok()?.trim().parse().ok()
    })
}

pub(crate) fn check_for_device() -> Result<()> {
    if std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1") {
        return Err(Error::Host(String::from(
            "MLX5_SINGLE_THREADED=1 has the driver abort the process when two threads use a card, \
             as a worker and the control thread do; unset it",
        )));
    }
    survey().map_err(no_device)
}

/// Cheap to clone: each acceptor and channel has a handle.
#[derive(Clone)]
pub(crate) struct Setup(Rc<RefCell<State>>);

struct State {
    epoll: Arc<OwnedFd>,
    token: u64,
    /// Opened at the first use, so that no device is touched until then.
    events: Option<Watched<EventChannel>>,
    /// Opened with those, unless a sandbox forbids it.
    hotplug: Option<Hotplug>,
    /// The event last fetched, until the owner of its token takes it.
    current: Option<CmEvent>,
    /// By the endpoint's id.
    cards: HashMap<u64, Vec<Arc<CardQueue>>>,
}

impl Setup {
    pub(crate) fn new(epoll: Arc<OwnedFd>, token: u64) -> Self {
        Self(Rc::new(RefCell::new(State {
            epoll,
            token,
            events: None,
            hotplug: None,
            current: None,
            cards: HashMap::new(),
        })))
    }

    pub(super) fn create_id(&self, token: u64) -> Result<CmId> {
        let state = &mut *self.0.borrow_mut();
        if state.events.is_none() {
            let log =
                |cause: &_| tracing::debug!(%cause, "the kernel's news of devices is out of reach");
            state.hotplug = Hotplug::watch(&state.epoll, state.token).inspect_err(log).ok();
        }
        let mut create = || {
            let events = match &mut state.events {
                Some(events) => events,
                none => none.insert(Watched::new(
                    &state.epoll,
                    EventChannel::new()?,
                    state.token,
                    EventFlags::IN,
                )?),
            };
            CmId::new(&events.share(), token)
        };
        let action = "use the RDMA connection manager (/dev/infiniband/rdma_cm, module rdma_ucm)";
        create().map_err(|cause| Error::os(action, cause))
    }

    pub(super) fn take_event(&self, token: u64) -> Option<CmEvent> {
        self.0.borrow_mut().current.take_if(|event| event.token == token)
    }

    /// Lets go of the cards that have failed or gone, since a removal may be waiting for that. One
    /// stays until its connections have gone, so that their windows can be revoked.
    pub(super) fn retire_cards(&self) {
        let is_spent = |card: &mut Arc<CardQueue>| {
            card.is_unused() && (card.queue.check().is_err() || card.domain.device.is_gone())
        };
        for cards in self.0.borrow_mut().cards.values_mut() {
            cards.extract_if(.., is_spent).for_each(CardQueue::retire);
        }
    }

    /// The endpoint's queue on the id's device. The first use registers its pool there.
    pub(super) fn card(&self, offer: &Offer, id: &CmId) -> Result<Arc<CardQueue>> {
        self.retire_cards();
        let mut state = self.0.borrow_mut();
        let cards = state.cards.entry(offer.local.id).or_default();
        if let Some(card) = cards.iter().find(|card| card.serves(id)) {
            return Ok(card.clone());
        }
        let card = Arc::new(CardQueue::open(id, &offer.local)?);
        let polled = (card.clone(), false);
        offer.local.on_worker::<Link>(offer.conn, |pollers, _| pollers.verbs.cards.push(polled));
        cards.push(card.clone());
        Ok(card)
    }
}

fn ip_of(target: &Target) -> SocketAddr {
    let Target::Ip(address) = target else { unreachable!("its addresses name hosts") };
    *address
}

impl transport::Setup for Setup {
    fn check_host(&self) -> Result<()> {
        let found = check_for_device();
        self.retire_cards();
        found
    }

    fn listen(&mut self, target: &mut Target, token: u64) -> Result<Box<dyn transport::Acceptor>> {
        let address = ip_of(target);
        // Linux takes a loopback address to mean every address. Checking each request would not
        // keep other hosts out, since the client writes both of its addresses.
        if address.ip().to_canonical().is_loopback() {
            return Err(Error::Invalid(format!(
                "{} is a loopback address, at which RDMA would serve other hosts too; use \
                 shm://NAME for this host alone, or else the card's address or 0.0.0.0",
                address.ip()
            )));
        }
        let acceptor = Acceptor::new(self, address, token)?;
        *target = Target::Ip(acceptor.address);
        Ok(Box::new(acceptor))
    }

    fn dial(
        &mut self,
        target: &Target,
        _host: Option<&str>,
        settings: &Settings,
        token: u64,
    ) -> Result<Box<dyn transport::Channel>, CloseReason> {
        Ok(Box::new(Channel::outgoing(self, self.create_id(token)?, ip_of(target), settings)?))
    }

    fn next_ready(&mut self) -> Option<u64> {
        let mut state = self.0.borrow_mut();
        state.current = state.events.as_ref()?.share().next_event();
        let token = state.current.as_ref().map(|event| event.token);
        let may_have_lost_device = match &state.current {
            Some(event) => event.kind == DEVICE_REMOVAL,
            None => state.hotplug.as_ref().is_some_and(Hotplug::tells_of_removal),
        };
        drop(state);
        if may_have_lost_device {
            let _ = self.check_host();
        }
        token
    }

    fn withdraw(&mut self, endpoint: &Local, window: &Window) {
        self.0
            .borrow()
            .cards
            .get(&endpoint.id)
            .into_iter()
            .flatten()
            .for_each(|card| card.deregister(window));
    }

    fn detach(&mut self, endpoint: &Local) {
        self.0.borrow_mut().cards.remove(&endpoint.id);
    }
}

/// librdmacm answers `ENODEV` for a device that it could not open, whatever the cause.
fn no_device(cause: io::Error) -> Error {
    let cards = match fs::read_dir(SYSFS) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            return Error::os("look for RDMA devices", cause);
        }
        cards => cards.map_or(0, Iterator::count),
    };
    if cards == 0 {
        return Error::Host(String::from(
            "this machine has no RDMA device; use tcp://HOST:PORT, or shm://NAME within one host, or add a card or Soft-RoCE",
        ));
    }
    let open = |node: fs::DirEntry| fs::File::options().read(true).write(true).open(node.path());
    let nodes = fs::read_dir(DEVICE_NODES).into_iter().flatten().flatten();
    let mut nodes = nodes.filter(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs"));
    match nodes.find_map(|node| open(node).err()) {
        Some(cause) => Error::os(format_args!("open the RDMA device in {DEVICE_NODES}"), cause),
        None => Error::Host(format!(
            "this machine has an RDMA device, but this process cannot open it ({cause}); install rdma-core's \
             libraries and providers (librdmacm1, ibverbs-providers), and in a container pass {DEVICE_NODES}"
        )),
    }
}
