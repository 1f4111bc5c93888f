//! Addresses, and the transport that each picks.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::{Error, Result};

const MAX_NAME: usize = 64;
/// What `sockaddr_un` holds.
const MAX_SOCKET_PATH: usize = 107;

/// How a connection's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, within one host.
    Shm,
    /// RDMA verbs.
    Rdma,
    /// TCP, on any network.
    Tcp,
    /// TCP with TLS 1.3, which encrypts it and proves who the server is.
    Tls,
    /// The best of those that both sides allow and that works. Only addresses and requests have it.
    Auto,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    Name(String),
    Path(PathBuf),
    Host(String, u16),
}

/// Where to listen or connect.
///
/// | Form | With a service name |
/// | --- | --- |
/// | `shm://NAME` | `shm://NAME/SERVICE` |
/// | `shm:///path/of/socket` | `shm:///path/of/socket#SERVICE` |
/// | `rdma://HOST:PORT` | `rdma://HOST:PORT/SERVICE` |
/// | `tcp://HOST:PORT` | `tcp://HOST:PORT/SERVICE` |
/// | `tls://HOST:PORT` | `tls://HOST:PORT/SERVICE` |
/// | `auto://HOST:PORT` | `auto://HOST:PORT/SERVICE` |
///
/// `HOST` is a name, an IPv4 address or an IPv6 address in brackets. A listener can also use
/// `0.0.0.0`, `[::]` or `*`, and port 0.
#[derive(Clone, PartialEq, Eq, Hash, derive_more::Debug, derive_more::Display)]
#[debug("{:?}", _0.text)]
#[display("{}", _0.text)]
pub struct Address(Box<Parts>);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Parts {
    transport: Transport,
    location: Location,
    service: Option<String>,
    text: String,
}

impl Address {
    pub(crate) fn new(transport: Transport, location: Location, service: Option<String>) -> Self {
        let (mut text, separator) = match &location {
            Location::Name(name) => (format!("{transport}://{name}"), '/'),
            Location::Path(path) => (format!("{transport}://{}", path.display()), '#'),
            Location::Host(host, port) if host.contains(':') => {
                (format!("{transport}://[{host}]:{port}"), '/')
            }
            Location::Host(host, port) => (format!("{transport}://{host}:{port}"), '/'),
        };
        if let Some(service) = &service {
            text = format!("{text}{separator}{service}");
        }
        Self(Box::new(Parts { transport, location, service, text }))
    }

    pub(crate) fn of_socket(transport: Transport, socket: SocketAddr) -> Self {
        Self::new(
            transport,
            Location::Host(socket.ip().to_canonical().to_string(), socket.port()),
            None,
        )
    }

    /// Does nothing to an address that has no port.
    pub(crate) fn with_port(&self, port: u16) -> Self {
        let Location::Host(host, _) = self.location() else { return self.clone() };
        Self::new(self.transport(), Location::Host(host.clone(), port), self.0.service.clone())
    }

    /// Whether it can only mean something on this host.
    pub(crate) fn is_same_host(&self) -> bool {
        self.port().is_none()
    }

    /// The transport that it picks.
    pub fn transport(&self) -> Transport {
        self.0.transport
    }

    /// The service name, if it has one.
    pub fn service(&self) -> Option<&str> {
        self.0.service.as_deref()
    }

    /// The port, if its transport has ports.
    pub fn port(&self) -> Option<u16> {
        match self.location() {
            Location::Host(_, port) => Some(*port),
            _ => None,
        }
    }

    /// The host, if it is given as an IP address, as a remote client's always is.
    pub fn ip(&self) -> Option<IpAddr> {
        self.host()?.parse().ok()
    }

    pub(crate) fn host(&self) -> Option<&str> {
        match self.location() {
            Location::Host(host, _) => Some(host),
            _ => None,
        }
    }

    pub(crate) fn location(&self) -> &Location {
        &self.0.location
    }
}

impl From<SocketAddr> for Address {
    /// The `rdma://` address with this IP address and port.
    fn from(socket: SocketAddr) -> Self {
        Self::of_socket(Transport::Rdma, socket)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text.trim()).map_err(|cause| Error::Invalid(format!("address {text:?}: {cause}")))
    }
}

fn parse(text: &str) -> Result<Address, String> {
    const FORMS: &str =
        "write shm://NAME, auto://HOST:PORT, tcp://HOST:PORT, tls://HOST:PORT or rdma://HOST:PORT";
    let (scheme, rest) = text.split_once("://").ok_or(format!("it names no transport; {FORMS}"))?;
    if text.contains(char::is_control) {
        return Err("it holds a control character; remove that".to_owned());
    }
    let separator = if rest.starts_with('/') { '#' } else { '/' };
    let (location, service) = rest.split_once(separator).unwrap_or((rest, ""));
    let (transport, location) = match scheme.to_lowercase().as_str() {
        "shm" if separator == '/' => (Transport::Shm, Location::Name(name(location, "socket")?)),
        "shm" if location.len() > MAX_SOCKET_PATH => {
            return Err(format!("a socket's path has at most {MAX_SOCKET_PATH} bytes; shorten it"));
        }
        "shm" if location.ends_with('/') => {
            return Err("it names a directory; add a socket's name".into());
        }
        "shm" => (Transport::Shm, Location::Path(location.into())),
        "rdma" => (Transport::Rdma, host_and_port(location, Transport::Rdma)?),
        "tcp" => (Transport::Tcp, host_and_port(location, Transport::Tcp)?),
        "tls" => (Transport::Tls, host_and_port(location, Transport::Tls)?),
        "auto" => (Transport::Auto, host_and_port(location, Transport::Auto)?),
        _ => return Err(format!("{scheme:?} is not a transport; {FORMS}")),
    };
    let service = (!service.is_empty()).then(|| name(service, "service")).transpose()?;
    Ok(Address::new(transport, location, service))
}

pub(crate) fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn name(text: &str, noun: &str) -> Result<String, String> {
    if is_plain(text) && text.len() <= MAX_NAME && !text.starts_with('.') {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{text:?} is not a {noun} name; use 1 to {MAX_NAME} letters, digits, `-`, `_` and `.`, \
         with no `.` first"
    ))
}

fn host_and_port(text: &str, transport: Transport) -> Result<Location, String> {
    let (host, port) = text
        .rsplit_once(':')
        .filter(|_| !text.ends_with(']'))
        .ok_or(format!("it has no port; write {transport}://HOST:PORT"))?;
    let port =
        port.parse().map_err(|_| format!("{port:?} is not a port; choose from 0 to 65535"))?;
    let host = match host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')) {
        Some(inner) => {
            let (ip, zone) = inner.split_once('%').unwrap_or((inner, "0"));
            (ip.parse::<Ipv6Addr>().is_ok() && is_plain(zone)).then_some(inner)
        }
        None if host == "*" => Some("0.0.0.0"),
        None if host.chars().all(|c| c.is_ascii_digit() || c == '.') => {
            host.parse::<std::net::Ipv4Addr>().is_ok().then_some(host)
        }
        None => is_plain(host).then_some(host),
    }
    .ok_or(format!("{host:?} is not a host; give a name, an IPv4 address or [an IPv6 address]"))?;
    Ok(Location::Host(host.to_owned(), port))
}

impl AsRef<str> for Address {
    fn as_ref(&self) -> &str {
        &self.0.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back() {
        let cases = [
            ("shm://orders", None),
            ("shm://hub/orders", Some("orders")),
            ("shm:///run/app/hub.sock", None),
            ("shm:///run/app/hub.sock#orders", Some("orders")),
            ("rdma://192.0.2.1:7471", None),
            ("rdma://[2001:db8::1]:0/orders", Some("orders")),
            ("tcp://node-7.example:7471/orders", Some("orders")),
            ("tls://node-7.example:7471", None),
            ("auto://node-7.example:7471/orders", Some("orders")),
            ("rdma://[fe80::1%eth0]:1", None),
            ("rdma://node-7.example:7471/orders", Some("orders")),
        ];
        for (text, service) in cases {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.as_ref(), address.service()), (text, service));
        }
        assert_eq!(" RDMA://*:1/ ".parse::<Address>().unwrap().as_ref(), "rdma://0.0.0.0:1");
    }

    #[test]
    fn a_wrong_address_says_what_is_wrong() {
        let cases = [
            ("orders", "names no transport"),
            ("udp://host:1", "\"udp\" is not a transport"),
            ("tcp://host", "no port; write tcp://HOST:PORT"),
            ("shm://", "not a socket name"),
            ("shm://..", "not a socket name"),
            ("shm://a/b/c", "not a service name"),
            ("shm:///", "names a directory"),
            ("shm:///a\nb", "control character"),
            ("rdma://host", "no port"),
            ("rdma://[::1]", "no port"),
            ("rdma://host:99999", "not a port"),
            ("rdma://::1:7471", "not a host"),
            ("rdma://192.0.2:7471", "not a host"),
            ("rdma://:7471", "not a host"),
        ];
        for (text, expected) in cases {
            let message = text.parse::<Address>().unwrap_err().to_string();
            assert!(message.contains(expected) && !message.contains('\n'), "{message}");
        }
    }
}
