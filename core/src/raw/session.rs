//! Making bare connections through the control thread, as an endpoint's are made.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::base::next_serial;
use crate::config::Settings;
use crate::control::{Control, Party, Plan};
use crate::transport::verbs::{Bare, Dimensions, News};
use crate::transport::{Channel, Errand};
use crate::{Address, CloseReason, Error, Peer, Request};

/// Makes our private data.
type Greeter = Box<dyn Fn(&Bare) -> Vec<u8> + Send>;
type Owner = Box<dyn FnOnce(Made) + Send>;

/// What a foreign protocol needs of its connections.
pub(crate) struct Protocol {
    pub(crate) dimensions: Dimensions,
    pub(crate) hello: Greeter,
    pub(crate) settings: Arc<Settings>,
}

/// A connection with a server's private data, or why there is none.
type Made = Result<(Bare, Vec<u8>), CloseReason>;

/// When an accepted connection is handed over.
#[derive(PartialEq)]
pub(crate) enum HandOver {
    /// As soon as the accept is sent, for a protocol in which the client sends first.
    Early,
    WhenOpen,
}

/// Keeps the control thread running, and has it forget the session on drop.
struct SessionGuard {
    control: Arc<Control>,
    serial: u64,
    /// What must be dropped on the control thread, after the queue pair.
    remains: Option<Box<dyn Send>>,
}

impl SessionGuard {
    /// Runs an errand on the control thread, and waits for that.
    fn run(&self, errand: Errand) {
        if self.control.is_current() {
            return errand();
        }
        let _ = self.control.commands.ask(|_| errand());
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        let (serial, remains) = (self.serial, self.remains.take());
        self.control.commands.send(move |controller| controller.retire(serial, remains));
    }
}

struct BareParty {
    protocol: Protocol,
    when: HandOver,
    /// That of the current attempt, until it is handed over.
    bare: Option<Bare>,
    owner: Option<(SessionGuard, Owner)>,
    news: Option<Arc<News>>,
}

impl BareParty {
    fn new(
        protocol: Protocol,
        when: HandOver,
        serial: u64,
        owner: impl FnOnce(Made) + Send + 'static,
    ) -> Result<Box<Self>, Error> {
        let session = SessionGuard { control: Control::shared()?, serial, remains: None };
        Ok(Box::new(Self {
            protocol,
            when,
            bare: None,
            owner: Some((session, Box::new(owner))),
            news: None,
        }))
    }

    fn greet(&mut self, channel: &mut dyn Channel) -> Result<(), CloseReason> {
        let Protocol { dimensions, hello, settings } = &self.protocol;
        self.bare = Some(Bare::greet(channel, *dimensions, settings, hello)?);
        Ok(())
    }

    fn hand_over(&mut self, answer: Vec<u8>) {
        if let Some((mut bare, (mut session, owner))) = self.bare.take().zip(self.owner.take()) {
            (self.news, session.remains) = (Some(bare.news.clone()), Some(bare.share_id()));
            bare.on_control_thread = Some(Box::new(move |errand| session.run(errand)));
            owner(Ok((bare, answer)));
        }
    }
}

impl Party for BareParty {
    fn settings(&self) -> &Arc<Settings> {
        &self.protocol.settings
    }

    fn request(&mut self, channel: &mut dyn Channel, _target: &Address) -> Result<(), CloseReason> {
        self.greet(channel)
    }

    fn accept(&mut self, channel: &mut dyn Channel, _hello: &[u8]) -> Result<(), CloseReason> {
        self.greet(channel)?;
        if self.when == HandOver::Early {
            self.hand_over(Vec::new());
        }
        Ok(())
    }

    fn open(
        &mut self,
        _channel: &mut dyn Channel,
        _peer: Peer,
        answer: Vec<u8>,
    ) -> Result<(), CloseReason> {
        self.hand_over(answer);
        Ok(())
    }

    fn on_hang_up(&mut self) {
        self.bare = None;
    }

    fn on_failure(&mut self, reason: CloseReason) {
        self.bare = None;
        match self.owner.take().map(|(_, owner)| owner) {
            Some(owner) => owner(Err(reason)),
            None => self.on_loss(reason),
        }
    }

    fn on_loss(&mut self, reason: CloseReason) {
        self.news.as_ref().inspect(|news| news.tell(Some(reason)));
    }

    fn heartbeat(&self) -> Option<Duration> {
        Some(self.protocol.settings.heartbeat)
    }

    fn on_heartbeat(&mut self) {
        self.news.as_ref().inspect(|news| news.tell(None));
    }
}

/// Blocks for at most `timeouts.connect`.
pub(crate) fn connect(address: &Address, protocol: Protocol) -> Made {
    // Held meanwhile, so that after a failure this thread is the one to join the control thread.
    let control = Control::shared()?;
    await_made(|owner| {
        let serial = next_serial();
        let party =
            BareParty::new(protocol, HandOver::WhenOpen, serial, move |made| _ = owner.send(made))?;
        let plan = Plan { addresses: vec![address.clone()], ..Plan::default() };
        control.commands.send(move |controller| controller.connect(serial, party, plan));
        Ok(())
    })
}

/// Does not block. `owner` runs on the control thread.
pub(crate) fn accept(
    request: Request,
    protocol: Protocol,
    when: HandOver,
    owner: impl FnOnce(Made) + Send + 'static,
) -> Result<(), Error> {
    let party = BareParty::new(protocol, when, request.serial(), owner)?;
    request.accept_for(party);
    Ok(())
}

/// Has `start` begin a connection whose owner sends it here.
pub(super) fn await_made(start: impl FnOnce(mpsc::SyncSender<Made>) -> Result<(), Error>) -> Made {
    let (owner, made) = mpsc::sync_channel(1);
    start(owner)?;
    made.recv().unwrap_or(Err(Error::Closed.into()))
}
