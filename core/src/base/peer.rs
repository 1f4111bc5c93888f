//! Who is at the other end.
#![allow(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use super::{Address, Error, Fallback, Result, Transport};

/// Who a same-host peer is, as the kernel says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// Its process id, unless it is in a PID namespace that this process cannot see.
    pub pid: Option<u32>,
    /// Its effective user id.
    pub uid: u32,
    /// Its effective group id.
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
}

/// Who a TLS peer is. It has proved that it holds this certificate's key, and that `tls.authority`
/// signed it.
///
/// It is shown as its first URI, DNS name or IP address, or else its subject.
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[non_exhaustive]
pub struct Certificate {
    /// As RFC 4514 writes it, such as `CN=orders,O=Example`.
    pub subject: String,
    /// The DNS names in its `subjectAltName`.
    pub dns_names: Vec<String>,
    /// The IP addresses in that.
    pub ip_addresses: Vec<IpAddr>,
    /// The URIs in that, such as a SPIFFE id.
    pub uris: Vec<String>,
    /// The end of its validity. A connection that is open then stays open.
    pub expires: SystemTime,
    /// The whole of it, in DER.
    #[debug(skip)]
    pub der: Vec<u8>,
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.uris.first().or(self.dns_names.first()).cloned();
        let name = name.or_else(|| self.ip_addresses.first().map(IpAddr::to_string));
        // It ends up in logs and on terminals.
        f.pad(&name.as_ref().unwrap_or(&self.subject).replace(char::is_control, "?"))
    }
}

/// The other side of a request or a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// For a client, the address that accepted it. For a server, the client's address over RDMA
    /// and TCP, and the listener's over shared memory.
    pub address: Address,
    /// What carries the connection. In the request of an `auto://` client it is [`Transport::Auto`],
    /// since it is chosen after the accept.
    pub transport: Transport,
    /// For `auto://`: each better transport, from the best, and why it is not used.
    pub fallbacks: Vec<Fallback>,
    /// Known over shared memory only.
    pub credentials: Option<Credentials>,
    /// Known over TLS, and after a meeting there: a server's always, and a client's if `tls.client_certificates` asks for it.
    pub certificate: Option<Arc<Certificate>>,
    /// The application's bytes from its hello.
    pub data: Vec<u8>,
}

impl Credentials {
    /// Those of the process at the other end of a Unix socket.
    pub(crate) fn of_peer(socket: BorrowedFd<'_>) -> Result<Self> {
        let read = || {
            // `struct ucred` is three 32-bit words. The pid is 0 when its namespace is out of sight.
            let [pid, uid, gid] = words(socket, libc::SO_PEERCRED)?[..] else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            let groups = match words(socket, libc::SO_PEERGROUPS) {
                // Some sandboxes' kernels lack the option.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOPROTOOPT) => Vec::new(),
                groups => groups?,
            };
            Ok(Self { pid: (pid != 0).then_some(pid), uid, gid, groups })
        };
        read().map_err(|cause: io::Error| Error::os("identify the peer", cause))
    }
}

fn words(socket: BorrowedFd<'_>, option: libc::c_int) -> io::Result<Vec<u32>> {
    let mut words = vec![0_u32; 3];
    loop {
        let mut len = (words.len() * 4) as libc::socklen_t;
        let (socket, into) = (socket.as_raw_fd(), words.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes, which `words` has, and then `len` itself.
        let status =
            unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, option, into, &raw mut len) };
        let error = io::Error::last_os_error();
        words.resize(len as usize / 4, 0);
        if status == 0 {
            return Ok(words);
        }
        if error.raw_os_error() != Some(libc::ERANGE) {
            return Err(error);
        }
    }
}
