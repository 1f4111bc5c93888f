//! The handshake through the RDMA connection manager, for our protocol and the foreign ones. Each
//! side's hello is its private data.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::card::{Accepting, Granted};
use super::cm::{CmEvent, CmId, REMOVED, ReadDepths, Retries};
use super::credit::Credit;
use super::packet::longest_deep_body;
use super::packet_queue::PacketQueue;
use super::sizes::Sizes;
use super::sys::rdma_cm_event_type as kind;
use super::{Link, Setup};
use crate::base::Ticket;
use crate::config::Settings;
use crate::transport::setup::LEFT_EARLY;
use crate::transport::{self, AnyLink, Offer, Opened, Step, Terms};
use crate::wire::hello::HelloPacket;
use crate::wire::refusal::Refusal;
use crate::{CloseReason, Error};

/// The InfiniBand CM's reasons for a reject.
const NO_LISTENER: i32 = 8;
const BY_THE_APPLICATION: i32 = 28;

/// Our protocol's half of a connection, between its hello and its link.
struct Prepared {
    packets: PacketQueue,
    granted: Granted,
    ours: HelloPacket,
    /// Known to a server from the request, and to a client from the accept.
    theirs: Option<HelloPacket>,
    _accepting: Option<Accepting>,
}

pub(super) struct Channel {
    prepared: Option<Box<Prepared>>,
    /// On a server, the reads that the client asked for.
    pub(super) wanted: Option<ReadDepths>,
    /// A client's hello, until the first step gives it.
    hello: Option<Vec<u8>>,
    is_established: bool,
    pub(super) id: Arc<CmId>,
    setup: Setup,
    /// Held while its peer could read the pool.
    _reader: Option<Ticket>,
}

impl Channel {
    fn new(setup: &Setup, id: CmId) -> Self {
        let (id, setup) = (Arc::new(id), setup.clone());
        Self {
            prepared: None,
            wanted: None,
            hello: None,
            is_established: false,
            id,
            setup,
            _reader: None,
        }
    }

    /// The channel for a request's event, whose own events will carry `token`.
    pub(super) fn incoming(setup: &Setup, request: CmEvent, token: u64) -> Option<Self> {
        let mut id = request.client?;
        id.set_token(token);
        let mut channel = Self::new(setup, id);
        (channel.wanted, channel.hello) = (Some(request.read_depths), Some(request.data));
        Some(channel)
    }

    pub(super) fn outgoing(
        setup: &Setup,
        id: CmId,
        target: SocketAddr,
        settings: &Settings,
    ) -> Result<Self, CloseReason> {
        tune(&id, settings)?;
        id.resolve_address(settings.rdma_source, target).map_err(|cause| {
            match settings.rdma_source {
                Some(source) => CloseReason::Unreachable(format!(
                    "cannot reach {target} from {source}: {cause}; check rdma.source"
                )),
                None => unreachable(cause),
            }
        })?;
        Ok(Self::new(setup, id))
    }

    /// Sends our hello, as a client's request or a server's accept. The id has its queue pair.
    /// `unready` is how often the peer's card tries again when it finds no receive posted.
    pub(super) fn send_hello(
        &self,
        hello: &[u8],
        ours: ReadDepths,
        unready: u8,
        settings: &Settings,
    ) -> Result<(), CloseReason> {
        let retries = Retries { unanswered: settings.retries as u8, unready };
        let Some(wanted) = self.wanted else {
            return self.id.connect(hello, ours, retries).map_err(unreachable);
        };
        tune(&self.id, settings)?;
        let depths = ReadDepths {
            served: ours.served.min(wanted.served),
            issued: ours.issued.min(wanted.issued),
        };
        self.id.accept(hello, depths, retries).map_err(|cause| match cause.kind() {
            io::ErrorKind::ConnectionReset => LEFT_EARLY,
            _ => Error::os("accept an RDMA connection", cause).into(),
        })
    }

    /// Creates the queue pair, registers the window, and sends the hello that says so.
    fn greet(
        &mut self,
        offer: &Offer,
        service: [u8; 6],
        theirs: Option<HelloPacket>,
    ) -> Result<(), CloseReason> {
        self._reader = offer.local.admit_queue_pair()?;
        let (settings, card) = (&offer.local.settings, self.setup.card(offer, &self.id)?);
        let mut sizes = Sizes::new(settings, card.connections.count());
        theirs.iter().for_each(|theirs| sizes.agree_with(theirs));
        let mut ours = HelloPacket {
            refuses_reads: !settings.remote_reads,
            adapts: sizes.adapts,
            small_message: sizes.small_message,
            depth: sizes.credits as u8,
            max_message: offer.max_pooled_message(),
            ..offer.hello(service, theirs.as_ref())
        };
        let granted = Granted::default();
        if let (Some(window), Some(key)) = (&offer.window, &mut ours.window) {
            let start = card.register(window, &granted, key.slot)?;
            (key.address, key.rkey) = (start.address, start.key);
        }
        let packets = PacketQueue::new(&self.id, &card, offer, sizes)?;
        ours.starts_deep = packets.receives.is_deep();
        let (hello, mut depths) = (ours.encode(), card.domain.read_depths);
        let _accepting = theirs.is_some().then(|| card.list_as_accepting(&packets.qp));
        self.prepared = Some(Box::new(Prepared { packets, granted, ours, theirs, _accepting }));
        if !settings.remote_reads {
            depths.served = 0;
        }
        // Credits mean that a receive is always posted. If none is, fail rather than wait for ever.
        self.send_hello(&hello, depths, 3, settings)
    }
}

impl transport::Channel for Channel {
    fn advance(&mut self) -> Result<Option<Step>, CloseReason> {
        let Some(event) = self.setup.take_event(self.id.token()) else {
            return Ok(self.hello.take().map(Step::Hello));
        };
        match event.kind {
            kind::RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.id.resolve_route().map(|()| None).map_err(unreachable)
            }
            kind::RDMA_CM_EVENT_ROUTE_RESOLVED => Ok(Some(Step::Reached)),
            kind::RDMA_CM_EVENT_ESTABLISHED => {
                self.is_established = true;
                // A foreign protocol has no credits for all that it sends.
                if self.prepared.is_none() {
                    self.id.shorten_unready_wait();
                }
                Ok(Some(Step::Accepted(event.data)))
            }
            kind::RDMA_CM_EVENT_REJECTED if self.wanted.is_some() || self.is_established => {
                Err(LEFT_EARLY)
            }
            kind::RDMA_CM_EVENT_REJECTED => match event.status {
                NO_LISTENER => Err(CloseReason::NoListener),
                // iWARP gives an error number, and only a server's own reject comes with data.
                ..0 if event.data.is_empty() => Err(CloseReason::NoListener),
                BY_THE_APPLICATION | ..0 => Ok(Some(Step::Refused(Refusal::decode(&event.data)))),
                status => Err(CloseReason::Unavailable(format!(
                    "its connection manager gave reason {status}"
                ))),
            },
            kind::RDMA_CM_EVENT_ADDR_ERROR
            | kind::RDMA_CM_EVENT_ROUTE_ERROR
            | kind::RDMA_CM_EVENT_UNREACHABLE
            | kind::RDMA_CM_EVENT_CONNECT_ERROR => {
                Err(unreachable(io::Error::from_raw_os_error(event.status.saturating_abs())))
            }
            kind::RDMA_CM_EVENT_DISCONNECTED => {
                // This is the reply that the peer's kernel waits for.
                self.id.disconnect();
                Err(CloseReason::PeerLost("it died, aborted or broke the connection"))
            }
            kind::RDMA_CM_EVENT_DEVICE_REMOVAL => Err(REMOVED),
            _ => Ok(None),
        }
    }

    fn request(&mut self, offer: &Offer, service: [u8; 6]) -> Result<(), CloseReason> {
        self.greet(offer, service, None)
    }

    fn accept(&mut self, offer: &Offer, theirs: HelloPacket) -> Result<(), CloseReason> {
        self.greet(offer, theirs.service, Some(theirs))
            .map_err(|reason| if self.id.is_withdrawn() { LEFT_EARLY } else { reason })
    }

    fn refuse(&mut self, refusal: &Refusal) {
        self.id.reject(&refusal.encode());
    }

    fn open(&mut self, offer: &Offer, answer: &[u8]) -> Result<Opened, CloseReason> {
        let Prepared { packets, granted, ours, theirs, .. } =
            *self.prepared.take().ok_or(LEFT_EARLY)?;
        let theirs = theirs
            .map_or_else(|| HelloPacket::decode_accept(answer), Ok)
            .map_err(CloseReason::Protocol)?;
        let (mut terms, is_iwarp) = (Terms::between(&ours, &theirs), packets.card.domain.is_iwarp);
        let (credits, adapts) = (ours.depth.min(theirs.depth).into(), ours.adapts && theirs.adapts);
        if adapts {
            terms.max_copied = longest_deep_body(terms.small_message);
        }
        let credit = Credit::new(credits, adapts, adapts && theirs.starts_deep);
        let mut link = Link::new(packets, granted, offer, credit, terms);
        if is_iwarp && terms.version > 1 {
            link.let_client_begin(self.wanted.is_none());
        }
        if theirs.window.is_some() {
            link.expect_operations();
        }
        Ok(Opened { link: AnyLink::Verbs(Box::new(link)), terms, theirs })
    }

    fn peer_address(&self) -> Option<SocketAddr> {
        self.id.peer_address()
    }

    fn port(&self) -> Option<transport::Port> {
        super::port::port_of(&self.id)
    }
}

impl Drop for Channel {
    /// Its link has gone before it, and may have been the last on a device that was removed.
    fn drop(&mut self) {
        self.prepared = None;
        self.setup.retire_cards();
    }
}

fn tune(id: &CmId, settings: &Settings) -> Result<(), Error> {
    id.tune(settings.ack_timeout as u8, settings.traffic_class.map(|class| class as u8))
        .map_err(|cause| Error::os("set rdma.ack_timeout and rdma.traffic_class", cause))
}

fn unreachable(cause: io::Error) -> CloseReason {
    // So says iWARP's TCP.
    if cause.kind() == io::ErrorKind::ConnectionRefused {
        return CloseReason::NoListener;
    }
    CloseReason::Unreachable(format!(
        "no RDMA device here reaches that host ({cause}); check the address, the route and the link"
    ))
}
