//! The client.

mod download;
pub(crate) mod link;
mod paths;
mod transfer;
mod upload;
mod watch;

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use link::Link;
use rustix::fs::FileType;
use rustix::io::Errno;
use sidelane::{CloseReason, Config, Window};
pub use watch::{Progress, Summary};

use crate::server::Refusal;
use crate::wire::{MAX_MSIZE, MIN_MSIZE, NONE, Reply, Request, VERSION, extension};
use crate::{Error, Result};

const ROOT: u32 = 0;

/// Makes a call, and gives what is picked from its proper reply.
macro_rules! ask {
    ($client:expr, $request:expr, $reply:pat => $value:expr) => {
        match $client.link.call(&$request)? {
            $reply => Ok($value),
            other => Err($crate::client::Fault::from(other)),
        }
    };
}
use ask;

/// How to connect.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientOptions {
    config: Config,
    timeout: Duration,
    is_plain: bool,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ClientOptions {
    /// The default settings, with the rkey extension.
    pub fn new() -> Self {
        Self { config: Config::default(), timeout: Duration::from_secs(60), is_plain: false }
    }

    /// The transport's settings. The client chooses its own pool, idling and message sizes.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// How long to wait for one answer before closing the connection. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Uses SEND and RECV alone, as Linux's client does, for a server without the extension. This
    /// is for RDMA: over TCP there is no extension, and over shared memory nothing else.
    pub fn plain(self, is_plain: bool) -> Self {
        Self { is_plain, ..self }
    }
}

/// A file on the server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, as the server gave it. Show it through [`Printable`](crate::Printable).
    pub name: OsString,
    /// Its type and permissions, as in `st_mode`.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its length in bytes.
    pub size: u64,
    /// When its contents last changed, in seconds since 1970.
    pub modified: i64,
    /// What it points to, if it is a symbolic link.
    pub target: Option<PathBuf>,
}

impl Entry {
    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        FileType::from_raw_mode(self.mode) == FileType::Directory
    }
}

/// A failure that has yet to be given its file's path.
enum Fault {
    Remote(io::Error),
    Local(io::Error),
    Complete(Error),
}

type Attempt<T> = Result<T, Fault>;

impl Fault {
    fn about(self, remote: &Path, local: &Path) -> Error {
        match self {
            Self::Remote(cause) => Error::Remote { path: remote.into(), cause },
            Self::Local(cause) => Error::Local { path: local.into(), cause },
            Self::Complete(error) => error,
        }
    }

    /// Over TCP, the answer to Tversion is how a server turns a client away.
    fn from_version(reply: Reply) -> Self {
        let Some(refusal) = Refusal::ALL.into_iter().find(|refusal| refusal.reply() == reply)
        else {
            return reply.into();
        };
        link::closed(CloseReason::Refused(refusal.to_string())).into()
    }

    fn is_missing(&self) -> bool {
        matches!(self, Self::Remote(cause) if cause.kind() == io::ErrorKind::NotFound)
    }
}

impl From<Reply> for Fault {
    /// For a reply that is not the one that was hoped for.
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Error { errno } if errno as i32 == Errno::SHUTDOWN.raw_os_error() => {
                Self::Remote(io::Error::other("the server is stopping"))
            }
            Reply::Error { errno } => Self::Remote(io::Error::from_raw_os_error(errno as i32)),
            _ => Error::Protocol("a reply does not fit its request").into(),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Complete(error)
    }
}

impl From<io::Error> for Fault {
    fn from(cause: io::Error) -> Self {
        Self::Local(cause)
    }
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Local(errno.into())
    }
}

/// A blocking connection to a server.
///
/// Paths are counted from the export's root. Symbolic links in them are followed, unless their
/// target is absolute. Links within a directory that is being copied are copied as links.
pub struct Client {
    link: Link,
    msize: u32,
    umask: u32,
    /// Made and granted when first needed. Their numbers are their places here.
    windows: Vec<Window>,
    last_fid: u32,
    /// The fids of the scopes that are open, innermost last.
    fids: Vec<u32>,
}

impl Client {
    /// Connects, and attaches as this process's user.
    ///
    /// # Errors
    ///
    /// For a wrong address, and a server that cannot be reached or that refuses.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &ClientOptions::new())
    }

    /// As [`connect`](Self::connect), with options.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect).
    pub fn connect_with(address: impl AsRef<str>, options: &ClientOptions) -> Result<Self> {
        let link = Link::connect(address.as_ref(), options)?;
        let msize = if link.is_plain() { MAX_MSIZE } else { extension::MSIZE };
        let (umask, windows, fids) = (upload::own_umask(), Vec::new(), Vec::new());
        let mut client = Self { link, msize, umask, windows, last_fid: ROOT, fids };
        client.perform("/".as_ref(), "".as_ref(), Self::attach).map(|()| client)
    }

    fn attach(&mut self) -> Attempt<()> {
        let request = Request::Version { msize: self.msize, version: VERSION };
        let (msize, version) = match self.link.call(&request)? {
            Reply::Version { msize, version } => (msize, version),
            other => return Err(Fault::from_version(other)),
        };
        if version != VERSION || !(MIN_MSIZE..=self.msize).contains(&msize) {
            return Err(Error::Protocol("it does not agree to 9P2000.L at a usable msize").into());
        }
        self.msize = msize;
        let uid = rustix::process::geteuid().as_raw();
        ask!(self, Request::Attach { fid: ROOT, auth: NONE, user: b"", tree: b"", uid }, Reply::Attach { .. } => ())
    }

    /// Sets what is told of each call's progress: after each piece, and ten times a second while
    /// waiting. If it breaks, the call ends in [`Error::Interrupted`].
    pub fn watch(&mut self, watcher: impl FnMut(&Progress) -> ControlFlow<()> + Send + 'static) {
        self.link.watch.watcher = Some(Box::new(watcher));
    }

    /// Looks a path up.
    ///
    /// # Errors
    ///
    /// [`Error::Remote`], or the connection's.
    pub fn entry(&mut self, path: impl AsRef<Path>) -> Result<Entry> {
        let path = path.as_ref();
        self.perform(path, path, |client| {
            let file = client.find(path)?;
            client.describe(&file, path.file_name().unwrap_or(path.as_os_str()).into())
        })
    }

    /// The names in a directory, sorted, without `.` and `..`.
    ///
    /// # Errors
    ///
    /// As [`entry`](Self::entry).
    pub fn names(&mut self, path: impl AsRef<Path>) -> Result<Vec<OsString>> {
        let path = path.as_ref();
        self.perform(path, path, |client| {
            let dir = client.find(path)?;
            Ok(client.list(dir.fid)?.into_iter().map(OsString::from_vec).collect())
        })
    }

    /// As [`names`](Self::names), with what is known of each. That takes two more round trips for each.
    ///
    /// # Errors
    ///
    /// As [`entry`](Self::entry).
    pub fn entries(&mut self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        let (path, mut entries) = (path.as_ref(), Vec::new());
        self.perform(path, path, |client| {
            let dir = client.find(path)?;
            for name in client.list(dir.fid)? {
                client.link.watch.check()?;
                entries.extend(client.scoped(|client| {
                    let file = client.child(dir.fid, &name)?;
                    file.map(|file| client.describe(&file, OsString::from_vec(name))).transpose()
                })?);
            }
            Ok(entries)
        })
    }

    /// Frames a public call.
    fn perform<T>(
        &mut self,
        remote: &Path,
        local: &Path,
        act: impl FnOnce(&mut Self) -> Attempt<T>,
    ) -> Result<T> {
        (self.link.watch.progress, self.link.watch.is_interrupted) = Default::default();
        self.scoped(act).map_err(|fault| fault.about(remote, local))
    }

    /// Frames a public call that moves data.
    fn copy(
        &mut self,
        remote: &Path,
        local: &Path,
        act: impl FnOnce(&mut Self) -> Attempt<()>,
    ) -> Result<Summary> {
        self.perform(remote, local, act)
            .map(|()| std::mem::take(&mut self.link.watch.progress.summary))
    }

    /// Clunks the fids that `act` makes, however it ends.
    fn scoped<T>(&mut self, act: impl FnOnce(&mut Self) -> Attempt<T>) -> Attempt<T> {
        let outer = self.fids.len();
        let outcome = act(self);
        self.fids.drain(outer..).for_each(|fid| self.link.tell(&Request::Clunk { fid }));
        outcome
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Plain 9P has no graceful close, so a client that keeps a fid is taken for lost.
        if self.link.is_plain() {
            self.link.leave(&Request::Clunk { fid: ROOT });
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("msize", &self.msize).finish_non_exhaustive()
    }
}
