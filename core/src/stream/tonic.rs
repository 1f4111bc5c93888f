//! What tonic asks of a transport.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use tonic::transport::server::Connected;
use tower_service::Service;

use super::AsyncStream;
use crate::{Address, Config};

/// A stream's addresses, which a tonic server finds among each request's extensions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectInfo {
    /// The server's.
    pub local_addr: Address,
    /// The client's.
    pub peer_addr: Address,
}

impl Connected for AsyncStream {
    type ConnectInfo = ConnectInfo;

    fn connect_info(&self) -> ConnectInfo {
        let stream = self.get_ref();
        ConnectInfo { local_addr: stream.local.clone(), peer_addr: stream.peer.clone() }
    }
}

/// Makes the streams of a tonic channel, for its `connect_with_connector`. They all go to one
/// address, whatever the channel's URI says.
#[derive(Clone, Debug)]
pub struct Connector {
    address: String,
    config: Option<Config>,
}

impl Connector {
    /// Connects as [`AsyncStream::connect`] does.
    pub fn new(address: impl AsRef<str>) -> Self {
        Self { address: address.as_ref().to_owned(), config: None }
    }

    /// Connects as [`AsyncStream::connect_with`] does.
    pub fn with_config(address: impl AsRef<str>, config: &Config) -> Self {
        Self { config: Some(config.clone()), ..Self::new(address) }
    }
}

impl<Uri> Service<Uri> for Connector {
    type Response = TokioIo<AsyncStream>;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { address, config } = self.clone();
        Box::pin(async move {
            let config = config.map_or_else(Config::from_env, Ok)?;
            AsyncStream::connect_with(address, &config).await.map(TokioIo::new)
        })
    }
}
