//! Where sockets live, and how a client reaches one.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::socket::{self, Socket};
use crate::config::Settings;
use crate::{CloseReason, Credentials, Error, Result};

/// The socket of `shm://NAME`.
pub(crate) fn socket_path(name: &str) -> Result<PathBuf> {
    let directory = match std::env::var_os("SIDELANE_DIR").filter(|directory| !directory.is_empty())
    {
        Some(directory) => directory.into(),
        None => private_directory()?,
    };
    let path = directory.join(name);
    match SocketAddrUnix::new(&path) {
        Ok(_) => Ok(path),
        Err(_) => {
            Err(Error::Invalid(format!("{path:?} is too long for a socket; shorten SIDELANE_DIR")))
        }
    }
}

/// The same for a user's services, cron jobs and shells, which `XDG_RUNTIME_DIR` is not.
fn default_directory() -> PathBuf {
    format!("/tmp/sidelane-{}", rustix::process::geteuid().as_raw()).into()
}

/// Makes the default directory, or checks that no other user has.
fn private_directory() -> Result<PathBuf> {
    let directory = default_directory();
    let fail = |cause| file_error("make the socket directory", &directory, cause);
    match DirBuilder::new().mode(0o700).create(&directory) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(fail(cause)),
        _ => {}
    }
    let found = fs::symlink_metadata(&directory).map_err(fail)?;
    let is_own = found.uid() == rustix::process::geteuid().as_raw();
    if found.is_dir() && is_own && found.mode() & 0o022 == 0 {
        return Ok(directory);
    }
    Err(Error::Host(format!(
        "{directory:?} is not a directory that only this user can write to; \
         remove it, or set SIDELANE_DIR"
    )))
}

/// Makes the directories above a listener's socket, for this user alone.
pub(super) fn prepare_directory(socket: &Path) -> Result<()> {
    match socket.parent() {
        Some(directory) if directory == default_directory() => private_directory().map(drop),
        Some(directory) => (DirBuilder::new().mode(0o700).recursive(true).create(directory))
            .map_err(|cause| file_error("make the socket directory", directory, cause)),
        None => Ok(()),
    }
}

/// A failure at a socket, its lock or its directory, with whose file is in the way.
pub(super) fn file_error(action: &str, path: &Path, cause: io::Error) -> Error {
    const ELSEWHERE: &str = "put the socket elsewhere, by SIDELANE_DIR or a path in the address";
    let nearest = path.ancestors().find_map(|path| Some((path, fs::symlink_metadata(path).ok()?)));
    let remedy = match (Errno::from_io_error(&cause), nearest) {
        (Some(Errno::ACCESS | Errno::PERM), Some((nearest, found))) => {
            let (owner, user) = (found.uid(), rustix::process::geteuid().as_raw());
            let mend = match found.is_dir() {
                true => "change its permissions",
                false => "remove it if its server has ended",
            };
            format!(
                "{nearest:?} belongs to user {owner} and this is user {user}; {mend}, or {ELSEWHERE}"
            )
        }
        (
            Some(
                Errno::ROFS
                | Errno::NOSPC
                | Errno::DQUOT
                | Errno::NOENT
                | Errno::NOTDIR
                | Errno::EXIST,
            ),
            _,
        ) => ELSEWHERE.to_owned(),
        _ => return Error::os(format_args!("{action} {path:?}"), cause),
    };
    Error::Host(format!("cannot {action} {path:?}: {cause}; {remedy}"))
}

/// Connects to a server whose user is trusted.
pub(super) fn dial(path: &Path, settings: &Settings) -> Result<Socket, CloseReason> {
    connect(SocketAddrUnix::new(path), &format!("{path:?}"), settings)
}

/// As [`dial`], at any address. Errors call it `name`.
pub(super) fn connect(
    address: rustix::io::Result<SocketAddrUnix>,
    name: &str,
    settings: &Settings,
) -> Result<Socket, CloseReason> {
    let socket = socket::create().map_err(|cause| Error::os("create a socket", cause))?;
    match address.and_then(|address| rustix::net::connect(&socket, &address)) {
        Ok(()) => {}
        Err(Errno::NOENT | Errno::CONNREFUSED | Errno::NOTDIR) => {
            return Err(CloseReason::NoListener);
        }
        Err(Errno::AGAIN) => return Err(CloseReason::Unavailable("its backlog is full".into())),
        Err(Errno::ACCESS) => {
            return Err(CloseReason::Refused(format!(
                "this user may not open {name}; check its directory's permissions, \
                 and the server's shm.allow_users"
            )));
        }
        Err(cause) => return Err(Error::os(format_args!("connect to {name}"), cause).into()),
    }
    let server = Credentials::of_peer(socket.as_fd())?;
    // The server gets to read our memory. Root could anyway.
    if server.uid != 0 && !settings.admits(&server) {
        return Err(CloseReason::Refused(format!(
            "the server runs as user {}; add it to shm.allow_users to trust it",
            server.uid
        )));
    }
    Ok(Socket(socket))
}
