//! Beginning a handshake, as a client or as a server, from the files as they are now.
//!
//! No session is resumed, so every connection has its certificates checked anew.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection};

use super::files::Files;
use super::{Cipher, provider};
use crate::config::Settings;
use crate::{Error, Policy, Result};

/// Our name in ALPN, by which another protocol's peer is told apart within the handshake.
const PROTOCOL: &[u8] = b"sidelane";
/// So many sets of files are remembered for clients.
const REMEMBERED: usize = 64;

fn cannot_begin(cause: impl std::fmt::Display) -> Error {
    Error::Host(format!("cannot begin a TLS handshake: {cause}"))
}

/// The files that the process has dialled with, the last used last. Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct Clients(Rc<RefCell<Vec<Files>>>);

impl Clients {
    pub(crate) fn begin(&self, host: &str, settings: &Settings) -> Result<Cipher> {
        let (mut known, name) = (self.0.borrow_mut(), name_to_check(host, settings)?);
        let mut files = match known.iter().position(|files| files.are_named_by(settings)) {
            Some(at) => known.remove(at),
            None => Files::open(settings)?,
        };
        let (authority, key) = (files.authority(), files.key());
        known.push(files);
        if known.len() > REMEMBERED {
            known.remove(0);
        }
        let authority = authority.ok_or(Error::Invalid(String::from(
            "tls.authority: a client needs it to check the server; name the PEM file of the \
             authority that signed the server's certificate",
        )))?;
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(cannot_begin)?
            .with_root_certificates(authority);
        let mut config = match key {
            Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => builder.with_no_client_auth(),
        };
        (config.alpn_protocols, config.resumption) =
            (vec![PROTOCOL.into()], Resumption::disabled());
        let connection = ClientConnection::new(Arc::new(config), name).map_err(cannot_begin)?;
        Ok(Cipher::new(connection.into()))
    }
}

fn name_to_check(host: &str, settings: &Settings) -> Result<ServerName<'static>> {
    let name = settings.tls_server_name.as_deref().unwrap_or(host);
    let without_zone = name.split('%').next().unwrap_or(name);
    ServerName::try_from(without_zone.to_owned()).map_err(|_| {
        Error::Invalid(format!("no certificate can be for {name:?}; check it, or tls.server_name"))
    })
}

/// What an acceptor shows, and whom it admits.
pub(crate) struct Server {
    files: Files,
    client_certificates: Policy,
}

impl Server {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        if settings.tls_certificate.is_none() {
            return Err(Error::Invalid(String::from(
                "tls.certificate: a server needs one; name its PEM file, and its key's in tls.key",
            )));
        }
        let client_certificates = settings.tls_client_certificates;
        Ok(Self { files: Files::open(settings)?, client_certificates })
    }

    /// The handshake comes before the hello that picks a listener, so it must suit them all.
    pub(crate) fn check_agrees(&self, settings: &Settings) -> Result<()> {
        if self.files.are_named_by(settings)
            && self.client_certificates == settings.tls_client_certificates
        {
            return Ok(());
        }
        Err(Error::AddressInUse(String::from(
            "this process listens at that port with other [tls] settings; give both listeners the \
             same, or a port each",
        )))
    }

    pub(crate) fn begin(&mut self) -> Result<Cipher> {
        let verifier = match (self.client_certificates, self.files.authority()) {
            (Policy::Off, _) => WebPkiClientVerifier::no_client_auth(),
            (policy, authority) => {
                let authority = authority.expect("the settings were checked");
                // The authorities' names are nobody's business, and a bundle's would fill the socket.
                let builder = WebPkiClientVerifier::builder_with_provider(authority, provider())
                    .clear_root_hint_subjects();
                let is_optional = policy == Policy::Prefer;
                let builder = if is_optional { builder.allow_unauthenticated() } else { builder };
                builder.build().map_err(cannot_begin)?
            }
        };
        let key = self.files.key().expect("a server has one");
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(cannot_begin)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![PROTOCOL.into()], 0);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Cipher::new(ServerConnection::new(Arc::new(config)).map_err(cannot_begin)?.into()))
    }
}
