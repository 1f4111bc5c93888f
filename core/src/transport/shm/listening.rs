//! A listening socket, which puts its files back when something removes them.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;
use sidelane_mempool::fork::CloseOnFork;

use super::name::{NameLock, OwnFile, remove_stale_socket};
use super::rendezvous::{file_error, prepare_directory};
use super::socket::{self, Socket};
use crate::base::{EDGES, Watched, new_timer, set_timer};
use crate::config::Settings;
use crate::wire::refusal::Refusal;
use crate::{Error, Result};

const BACKLOG: i32 = 4096;
/// How often the files are looked at. inotify would tell at once, but a user has only 128 of its
/// instances, and it misses a renamed ancestor or a mount on top.
const CHECK_EVERY: Duration = Duration::from_secs(1);
pub(super) const OWNER_ONLY: u32 = 0o600;
const EVERYONE: u32 = 0o666;

/// Lets other users reach a socket if any is allowed. Their credentials decide the rest.
pub(super) fn mode_for(settings: &Settings) -> u32 {
    let is_private = settings.allow_users.is_empty() && settings.allow_groups.is_empty();
    if is_private { OWNER_ONLY } else { EVERYONE }
}

struct BoundSocket {
    /// Before the socket, which keeps its inode from being used again.
    file: OwnFile,
    socket: Watched<CloseOnFork<OwnedFd>>,
}

impl BoundSocket {
    fn bind(path: &Path, mode: u32, epoll: &Arc<OwnedFd>, token: u64) -> Result<Self> {
        remove_stale_socket(path)?;
        let bind = || -> io::Result<Self> {
            let socket = socket::create()?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
            let file = OwnFile::new(path, &fs::symlink_metadata(path)?);
            rustix::fs::chmod(path, mode.into())?;
            rustix::net::listen(&socket, BACKLOG)?;
            // Edges, so that a client who cannot be accepted does not make us spin.
            Ok(Self { file, socket: Watched::new(epoll, Arc::new(socket), token, EDGES)? })
        };
        bind().map_err(|cause| file_error("listen at", path, cause))
    }
}

pub(crate) struct ListeningSocket {
    bound: BoundSocket,
    /// After the socket, whose file must be gone before the name is free.
    lock: NameLock,
    path: PathBuf,
    mode: u32,
    /// Given up when descriptors run out, so that the client can at least be turned away.
    spare: Option<CloseOnFork<OwnedFd>>,
    check_timer: Watched<OwnedFd>,
    /// Why the files could not be put back, which is logged only when it changes.
    obstacle: Option<Error>,
    epoll: Arc<OwnedFd>,
    token: u64,
}

impl ListeningSocket {
    /// `epoll` reports `token` whenever [`accept`](Self::accept) should be called.
    pub(crate) fn bind(path: &Path, epoll: &Arc<OwnedFd>, token: u64) -> Result<Self> {
        let check_timer = new_timer(epoll, token)?;
        set_timer(&check_timer, CHECK_EVERY, CHECK_EVERY);
        prepare_directory(path)?;
        let lock = NameLock::take(path)?;
        Ok(Self {
            bound: BoundSocket::bind(path, OWNER_ONLY, epoll, token)?,
            lock,
            path: path.to_owned(),
            mode: OWNER_ONLY,
            spare: socket::create().ok(),
            check_timer,
            obstacle: None,
            epoll: epoll.clone(),
            token,
        })
    }

    /// Widens the socket's mode to what these settings need.
    pub(crate) fn open_to_others(&mut self, settings: &Settings) -> Result<()> {
        if mode_for(settings) == OWNER_ONLY {
            return Ok(());
        }
        self.mode = EVERYONE;
        if !self.bound.file.is_in_place() {
            return Ok(());
        }
        rustix::fs::chmod(&self.path, self.mode.into())
            .map_err(|cause| file_error("let other users open", &self.path, cause.into()))
    }

    /// The next client. While there is one, the socket is reported again.
    ///
    /// # Errors
    ///
    /// When a client may be waiting that cannot even be turned away, so the caller must retry.
    pub(crate) fn accept(&mut self) -> Result<Option<Socket>, Errno> {
        let listener = &self.bound.socket;
        let accept = || Socket::accept(&**listener);
        let client = match accept() {
            Err(cause @ (Errno::MFILE | Errno::NFILE)) if self.spare.take().is_some() => accept()
                .map(|client| {
                    let why = Error::os("take a client, for it is out of descriptors", cause);
                    client.refuse(&Refusal::Unavailable(why.to_string()));
                    None
                }),
            outcome => outcome.map(Some),
        };
        if self.spare.is_none() {
            self.spare = socket::create().ok();
        }
        if client.is_ok() {
            listener.report_again();
        }
        if rustix::io::read(&*self.check_timer, &mut [0; 8]).is_ok() {
            self.check_files();
        }
        client.or_else(|cause| if cause == Errno::AGAIN { Ok(None) } else { Err(cause) })
    }

    fn check_files(&mut self) {
        if self.lock.file.is_in_place() && self.bound.file.is_in_place() {
            return;
        }
        let obstacle = self.restore_files().err();
        let path = self.path.display();
        match &obstacle {
            None => {
                tracing::warn!(target: "sidelane::host", %path, "a listener's files were removed; it is reachable again")
            }
            Some(cause) if obstacle != self.obstacle => {
                tracing::warn!(target: "sidelane::host", %path, %cause, "a listener's files were removed; it keeps trying");
            }
            Some(_) => {}
        }
        self.obstacle = obstacle;
    }

    fn restore_files(&mut self) -> Result<()> {
        prepare_directory(&self.path)?;
        if !self.lock.file.is_in_place() {
            self.lock = NameLock::take(&self.path)?;
        }
        if !self.bound.file.is_in_place() {
            self.bound = BoundSocket::bind(&self.path, self.mode, &self.epoll, self.token)?;
        }
        Ok(())
    }
}
