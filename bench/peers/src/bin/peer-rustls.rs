//! One side of a bare rustls stream over loopback, with the provider and the cipher that `tls://` uses.

use std::cell::RefCell;
use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::ops::DerefMut;
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, ConnectionCommon, RootCertStore, ServerConfig,
    ServerConnection, SideData, StreamOwned, SupportedCipherSuite,
};
use sidelane_peers::peer::{Options, pin};
use sidelane_peers::socket::{self, Tuning};

static CIPHER: SupportedCipherSuite = ring::cipher_suite::TLS13_AES_256_GCM_SHA384;

#[derive(Parser)]
struct Rustls {
    #[command(flatten)]
    peer: Options,
    #[command(flatten)]
    tuning: Tuning,
    /// The bytes that are encrypted for one write to the socket
    #[arg(long, default_value_t = 64 << 10)]
    batch: usize,
    /// The bytes of a buffer before rustls, which by itself reads a record or less at a time
    #[arg(long, default_value_t = 0)]
    read_ahead: usize,
}

struct Buffered(BufReader<TcpStream>);

impl Read for Buffered {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.0.read(room)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Rustls {
    fn run<S: SideData>(
        &self,
        mut session: impl DerefMut<Target = ConnectionCommon<S>>,
    ) -> Result<()> {
        let stream = socket::connect(&self.peer, &self.tuning)?;
        stream.set_nonblocking(false)?;
        session.complete_io(&mut &stream)?;
        stream.set_nonblocking(!self.peer.sleep)?;
        session.set_buffer_limit(Some(self.batch));
        let stream = Buffered(BufReader::with_capacity(self.read_ahead, stream));
        let stream = RefCell::new(StreamOwned::new(session, stream));
        self.peer.run(socket::link(&stream, self.peer.size), "loopback")
    }
}

fn main() -> Result<()> {
    let side = Rustls::parse();
    pin(side.peer.core)?;
    #[allow(deprecated, reason = "it is the provider of tls://")]
    let provider = CryptoProvider { cipher_suites: vec![CIPHER], ..ring::default_provider() };
    let certificate = CertificateDer::from_pem_file(side.peer.dir.join("certificate.pem"))?;
    if side.peer.server {
        let key = PrivateKeyDer::from_pem_file(side.peer.dir.join("key.pem"))?;
        let config = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)?;
        return side.run(ServerConnection::new(Arc::new(config))?);
    }
    let mut roots = RootCertStore::empty();
    roots.add(certificate)?;
    let config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    side.run(ClientConnection::new(Arc::new(config), Ipv4Addr::LOCALHOST.into())?)
}
