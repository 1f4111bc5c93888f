//! Making streams over RDMA, which are bare connections that speak rsockets.

use sidelane_polling::fork::ProcessBound;

use super::Stream;
use super::driver::ByteLink;
use crate::raw::backlog::{Backlog, BacklogEntry};
use crate::raw::session::{self, HandOver, Protocol};
use crate::transport::verbs::Bare;
use crate::transport::verbs::rsockets::wire::{self, Hello};
use crate::transport::verbs::rsockets::{self, Rsocket};
use crate::{Address, CloseReason, Config, Error, Request};

fn protocol(prefix: Vec<u8>, config: &Config) -> Protocol {
    let (settings, ours) = (config.settings.clone(), config.settings.clone());
    let hello = Box::new(move |bare: &Bare| [&prefix[..], &rsockets::hello(bare, &ours)].concat());
    Protocol { dimensions: rsockets::dimensions(&settings), hello, settings }
}

fn open(bare: Bare, theirs: Hello, config: &Config) -> Stream {
    let addresses = (bare.local.into(), bare.peer.into());
    let socket = ProcessBound::new(Rsocket::new(bare, theirs, &config.settings));
    let stream = Stream::new(ByteLink::Rdma(Box::new(socket)), addresses, config);
    // This offers the peer the rest of our buffer.
    stream.pipe.status();
    stream
}

pub(super) fn connect(address: &Address, config: &Config) -> Result<Stream, CloseReason> {
    let (bare, answer) =
        session::connect(address, protocol(wire::prefix(address.service()), config))?;
    Ok(open(bare, Hello::decode(&answer).map_err(CloseReason::Protocol)?, config))
}

/// The control thread accepts, so that a client need not wait for the application, as on TCP.
pub(super) fn listen(address: Address, config: &Config) -> Result<Backlog<Stream>, Error> {
    let (pattern, ours) = (wire::pattern(address.service()), config.clone());
    Backlog::listen(address, pattern, config, move |request, place| {
        accept(request, place, ours.clone()).unwrap_or_else(warn)
    })
}

fn accept(
    request: Request,
    place: BacklogEntry<Stream>,
    config: Config,
) -> Result<(), CloseReason> {
    let theirs =
        request.peer().data.get(wire::prefix(request.listener().address().service()).len()..);
    let theirs = Hello::decode(theirs.unwrap_or_default()).map_err(CloseReason::Protocol)?;
    Ok(session::accept(request, protocol(Vec::new(), &config), HandOver::WhenOpen, move |made| {
        made.map_or_else(warn, |(bare, _)| place.fill(open(bare, theirs, &config)));
    })?)
}

fn warn(reason: CloseReason) {
    tracing::warn!(%reason, "turned a stream away");
}
