//! The transports, and the contract that each fulfils.
//!
//! | Part | One for each | Runs on | Job |
//! | --- | --- | --- | --- |
//! | [`Setup`] | Process | The control thread | Listening, dialling and the handshake |
//! | [`Poller`] | Endpoint | Its worker | Finding the links that have work; sleeping |
//! | [`Link`], with [`OneSided`] | Connection | Its worker | Frames, loans, one-sided work and grants |
//!
//! This file lists the transports for endpoints. `base/address.rs` lists their schemes, and `stream`
//! has a list of its own.

pub(crate) mod bytes;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod knocks;
mod link;
mod local;
mod one_sided;
mod poller;
mod privacy;
mod setup;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg(verbs)]
pub(crate) mod verbs;
mod watched_word;

use std::net::ToSocketAddrs;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub(crate) use knocks::{Knock, Knocks};
pub(crate) use link::{Borrowed, Frames, Lease, Lender, Link};
pub(crate) use local::{Courier, Errand, Local, Update};
pub use one_sided::Outcome;
pub(crate) use one_sided::{Action, OneSided, Operation};
pub(crate) use poller::{Links, Poller};
pub(crate) use privacy::Privacy;
pub(crate) use setup::{Acceptor, Channel, Offer, Opened, Port, Setup, Step, Target, Terms};
pub(crate) use shm::{ChunkLoan, LargeRings, Log};
pub(crate) use watched_word::WatchedWord;

use crate::base::Location;
use crate::{Address, CloseReason, Error, Result, Transport};

/// A link of any transport. The data path takes it apart with [`dispatch`], and rarer work derefs it.
// Shared memory is inline because its fast path cannot spare a pointer chase.
// A tag of its own takes fewer instructions to test than a niche.
#[allow(clippy::large_enum_variant)]
#[repr(u8)]
pub(crate) enum AnyLink {
    Shm(shm::Link),
    #[cfg(verbs)]
    Verbs(Box<verbs::Link>),
    Tcp(Box<tcp::Link>),
}

/// Compiles `$body` once for each transport, with `$link` as the link in `$slot` and `$type` as its type.
/// Gives `None` if the slot has no link.
macro_rules! dispatch {
    ($slot:expr, $link:ident: $type:ident => $body:expr) => {{
        use $crate::transport::{self, AnyLink};
        match $slot {
            Some(AnyLink::Shm($link)) => {
                #[allow(dead_code)]
                type $type = transport::shm::Link;
                Some($body)
            }
            #[cfg(verbs)]
            Some(AnyLink::Verbs(boxed)) => {
                #[allow(dead_code)]
                type $type = transport::verbs::Link;
                let $link = &mut **boxed;
                Some($body)
            }
            rarer => {
                // Beside TCP's system calls a jump costs nothing. The fence keeps the compiler from
                // making one jump table of both matches, which would slow the others.
                $crate::base::unlikely();
                std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
                match rarer {
                    Some(AnyLink::Tcp(boxed)) => {
                        #[allow(dead_code)]
                        type $type = transport::tcp::Link;
                        let $link = &mut **boxed;
                        Some($body)
                    }
                    #[cfg(verbs)]
                    Some(AnyLink::Verbs(_)) => None,
                    Some(AnyLink::Shm(_)) | None => None,
                }
            }
        }
    }};
}
pub(crate) use dispatch;

impl Deref for AnyLink {
    type Target = dyn Link;

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Tcp(link) => &**link,
            #[cfg(verbs)]
            Self::Verbs(link) => &**link,
        }
    }
}

impl DerefMut for AnyLink {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        match self {
            Self::Shm(link) => link,
            Self::Tcp(link) => &mut **link,
            #[cfg(verbs)]
            Self::Verbs(link) => &mut **link,
        }
    }
}

/// An endpoint's poller of each transport.
pub(crate) struct Pollers {
    pub(crate) shm: shm::Poller,
    pub(crate) tcp: tcp::Poller,
    #[cfg(verbs)]
    pub(crate) verbs: verbs::Poller,
}

/// Runs `$body` with each of the [`Pollers`].
macro_rules! each_poller {
    ($pollers:expr, $poller:ident => $body:expr) => {{
        let $poller = &mut $pollers.shm;
        $body;
        let $poller = &mut $pollers.tcp;
        $body;
        #[cfg(verbs)]
        {
            let $poller = &mut $pollers.verbs;
            $body;
        }
    }};
}
pub(crate) use each_poller;

impl Pollers {
    pub(crate) fn new(local: &Arc<Local>) -> Self {
        Self {
            shm: shm::Poller::new(local.clone()),
            tcp: tcp::Poller::default(),
            #[cfg(verbs)]
            verbs: verbs::Poller::default(),
        }
    }
}

/// The set-up of each transport in this build. `epoll` reports `token` for [`Setup::next_ready`].
pub(crate) fn setups(epoll: &Arc<OwnedFd>, token: u64) -> Vec<(Transport, Box<dyn Setup>)> {
    #[cfg(not(verbs))]
    let _ = token;
    let tcp = tcp::Setup::new(epoll.clone());
    vec![
        (Transport::Shm, Box::new(shm::Setup::new(epoll.clone()))),
        #[cfg(feature = "tls")]
        (Transport::Tls, Box::new(tcp.with_tls())),
        (Transport::Tcp, Box::new(tcp)),
        #[cfg(verbs)]
        (Transport::Rdma, Box::new(verbs::Setup::new(epoll.clone(), token))),
    ]
}

/// What `auto://` prefers to the transport that it meets on, from the best.
pub(crate) const UPGRADES: [Transport; 2] = [Transport::Shm, Transport::Rdma];

/// Why this build cannot use a transport, if it cannot.
pub(crate) fn not_built(transport: Transport) -> Option<&'static str> {
    match transport {
        Transport::Rdma if !cfg!(verbs) => {
            Some("this build has no RDMA; enable sidelane's feature `rdma` or `rdma-dlopen`")
        }
        Transport::Tls if !cfg!(feature = "tls") => {
            Some("this build has no TLS; enable sidelane's feature `tls`")
        }
        _ => None,
    }
}

/// Parses an address that this build has the transport for.
pub(crate) fn parse_usable(text: &str) -> Result<Address> {
    let address: Address = text.parse()?;
    match not_built(address.transport()) {
        Some(why) => Err(Error::Invalid(format!("address {text:?}: {why}"))),
        None => Ok(address),
    }
}

/// The NUMA node that workers should be on, to be near the host's card.
pub(crate) fn preferred_numa_node() -> Option<usize> {
    #[cfg(verbs)]
    return verbs::card_numa_node();
    #[cfg(not(verbs))]
    None
}

/// What an address comes to on this host, which is never nothing. A host's name can block for seconds.
pub(crate) fn resolve(address: &Address) -> Result<Vec<Target>, CloseReason> {
    let (host, port) = match address.location() {
        Location::Name(name) => return Ok(vec![Target::Socket(shm::socket_path(name)?)]),
        Location::Path(path) => return Ok(vec![Target::Socket(path.clone())]),
        Location::Host(host, port) => (host.as_str(), *port),
    };
    let unknown = format!("the host name {host:?} is not known; check it");
    Err(CloseReason::Unreachable(match (host, port).to_socket_addrs() {
        Ok(found) if found.len() == 0 => unknown,
        Ok(found) => return Ok(found.map(Target::Ip).collect()),
        Err(cause) if cause.raw_os_error().is_some() => {
            Error::os(format_args!("look up {host:?}"), cause).to_string()
        }
        Err(cause) => format!("{unknown} ({cause})"),
    }))
}

/// The one target that a listener takes. This can block as [`resolve`] does.
pub(crate) fn resolve_to_bind(address: &Address) -> Result<Target> {
    let mut targets = resolve(address).map_err(|reason| match reason {
        CloseReason::Failed(error) => error,
        cause => Error::Invalid(format!("address \"{address}\": {cause}")),
    })?;
    // Debian gives a host's own name a loopback address too.
    targets.sort_by_key(|target| matches!(target, Target::Ip(socket) if socket.ip().is_loopback()));
    Ok(targets.swap_remove(0))
}

#[cfg(all(test, not(verbs)))]
#[test]
fn a_build_without_rdma_names_the_feature() {
    let error = parse_usable("rdma://host:1").unwrap_err();
    assert!(error.to_string().contains("`rdma` or `rdma-dlopen`"));
}

#[cfg(all(test, not(feature = "tls")))]
#[test]
fn a_build_without_tls_names_the_feature() {
    assert!(parse_usable("tls://host:1").unwrap_err().to_string().contains("feature `tls`"));
}
