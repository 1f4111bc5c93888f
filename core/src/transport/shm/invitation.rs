//! The sockets at which a server awaits the client of one `auto://` meeting.
//!
//! There are two of one name. The abstract one reaches other users, but stops at a network
//! namespace. The one in the socket directory reaches containers that share that.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use sidelane_mempool::fork::CloseOnFork;

use super::Setup;
use super::channel::Channel;
use super::listening::{OWNER_ONLY, mode_for};
use super::name::OwnFile;
use super::rendezvous::{self, file_error, prepare_directory, socket_path};
use super::socket::{self, Socket};
use crate::base::Watched;
use crate::config::Settings;
use crate::{CloseReason, Error, Result, transport};

const BACKLOG: i32 = 16;
/// What the kernel reports for every user that a user namespace does not map.
const OVERFLOW_USER: u32 = 65_534;

type Listening = Watched<CloseOnFork<OwnedFd>>;

/// No `shm://NAME` starts with a dot.
fn file_path(name: u64) -> Result<PathBuf> {
    socket_path(&format!(".auto-{name:016x}"))
}

/// The overflow user has none, since strangers pass for that user, and only a file keeps them out.
fn abstract_address(name: u64) -> Option<SocketAddrUnix> {
    let is_known = rustix::process::geteuid().as_raw() != OVERFLOW_USER;
    let name = format!("sidelane-auto-{name:016x}");
    SocketAddrUnix::new_abstract_name(name.as_bytes()).ok().filter(|_| is_known)
}

/// Connects to the server that has sent this name, if it is on this host and its user is trusted.
pub(super) fn dial(name: u64, settings: &Settings) -> Result<Socket, CloseReason> {
    let file = file_path(name).ok().filter(|path| fs::symlink_metadata(path).is_ok());
    let dialled = match (file, abstract_address(name)) {
        (Some(path), _) => rendezvous::dial(&path, settings),
        (None, Some(address)) => rendezvous::connect(Ok(address), "the meeting's socket", settings),
        (None, None) => Err(CloseReason::NoListener),
    };
    dialled.map_err(|reason| match reason {
        CloseReason::NoListener => CloseReason::Unreachable(String::from(
            "the server is on another host, or shares neither the network namespace nor SIDELANE_DIR",
        )),
        other => other,
    })
}

pub(super) struct Acceptor {
    /// Before the sockets, which keep its inode from being used again.
    file: Option<(OwnFile, PathBuf)>,
    sockets: Vec<Listening>,
    setup: Setup,
}

impl Acceptor {
    /// Either socket is enough.
    pub(super) fn bind(setup: &Setup, name: u64, token: u64) -> Result<Self> {
        let mut acceptor = Self { file: None, sockets: Vec::new(), setup: setup.clone() };
        // The file comes first, so that nobody who sees the other's name can take its place.
        let as_file = file_path(name).and_then(|path| {
            prepare_directory(&path)?;
            acceptor.bind_file(&path, token).map_err(|cause| file_error("listen at", &path, cause))
        });
        let Some(address) = abstract_address(name) else { return as_file.map(|()| acceptor) };
        let as_name = bound_to(&address).and_then(|socket| acceptor.listen(socket, token));
        let as_name = as_name.map_err(|cause| Error::os("listen at an abstract socket", cause));
        as_name.or(as_file).map(|()| acceptor)
    }

    fn bind_file(&mut self, path: &Path, token: u64) -> io::Result<()> {
        let socket = bound_to(&SocketAddrUnix::new(path)?)?;
        let file = OwnFile::new(path, &fs::symlink_metadata(path)?);
        rustix::fs::chmod(path, OWNER_ONLY.into())?;
        self.listen(socket, token)?;
        self.file = Some((file, path.to_owned()));
        Ok(())
    }

    fn listen(&mut self, socket: CloseOnFork<OwnedFd>, token: u64) -> rustix::io::Result<()> {
        rustix::net::listen(&socket, BACKLOG)?;
        let socket = Watched::new(&self.setup.epoll, Arc::new(socket), token, EventFlags::IN)?;
        self.sockets.push(socket);
        Ok(())
    }
}

fn bound_to(address: &SocketAddrUnix) -> rustix::io::Result<CloseOnFork<OwnedFd>> {
    let socket = socket::create()?;
    rustix::net::bind(&socket, address).map(|()| socket)
}

impl transport::Acceptor for Acceptor {
    fn add_listener(&mut self, settings: &Settings) -> Result<()> {
        let Some((_, path)) = &self.file else { return Ok(()) };
        rustix::fs::chmod(path, mode_for(settings).into())
            .map_err(|cause| file_error("let other users open", path, cause.into()))
    }

    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn transport::Channel>>> {
        for listening in &self.sockets {
            match Socket::accept(&**listening) {
                Ok(caller) => {
                    return Ok(Some(Box::new(Channel::incoming(&self.setup, caller, token)?)));
                }
                Err(Errno::AGAIN | Errno::CONNABORTED | Errno::INTR) => {}
                Err(cause) => return Err(Error::os("accept a client", cause)),
            }
        }
        Ok(None)
    }
}
