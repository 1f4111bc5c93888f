//! One side of unary gRPC calls from many Tokio tasks, with tonic and prost.
//!
//! The service and its client are what `tonic-prost-build` would generate, which needs `protoc`.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::task::{Context, Poll};

use anyhow::{Result, anyhow};
use clap::Parser;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use sidelane_peers::tasks::{self, Caller, Options, Payload, from_words, to_words};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::codegen::{BoxFuture, Service, StdError, http};
use tonic::server::UnaryService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

/// So large that HTTP/2's flow control never holds a call back.
const WINDOW: u32 = 16 << 20;

#[derive(Parser)]
struct Tonic {
    #[command(flatten)]
    options: Options,
    /// Share the tasks out among so many connections
    #[arg(long, default_value_t = 1)]
    connections: usize,
    /// Call straight on hyper's connection, without the queue and the task of a `Channel`
    #[arg(long)]
    direct: bool,
}

/// Fixed-width fields, which need no allocation and no varint.
#[derive(Clone, Copy, prost::Message)]
struct Words {
    #[prost(fixed64, tag = "1")]
    first: u64,
    #[prost(fixed64, tag = "2")]
    second: u64,
    #[prost(fixed64, tag = "3")]
    third: u64,
    #[prost(fixed64, tag = "4")]
    fourth: u64,
}

#[derive(Clone)]
struct Echo;

impl UnaryService<Words> for Echo {
    type Response = Words;
    type Future = Ready<Result<Response<Words>, Status>>;

    fn call(&mut self, request: Request<Words>) -> Self::Future {
        ready(Ok(Response::new(request.into_inner())))
    }
}

impl Service<http::Request<Body>> for Echo {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let mut grpc = tonic::server::Grpc::new(ProstCodec::default());
        Box::pin(async move { Ok(grpc.unary(Self, request).await) })
    }
}

async fn serve(dir: PathBuf) -> Result<()> {
    let incoming = TcpIncoming::bind((Ipv4Addr::LOCALHOST, 0).into())?.with_nodelay(Some(true));
    tasks::announce(&dir, incoming.local_addr()?)?;
    let server =
        Server::builder().initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW);
    Ok(server.serve_with_incoming(Echo, incoming).await?)
}

#[derive(Clone)]
struct Direct(http2::SendRequest<Body>);

impl Service<http::Request<Body>> for Direct {
    type Response = http::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, hyper::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}

#[derive(Clone)]
struct Client<T>(Grpc<T>);

impl<T, B> Caller for Client<T>
where
    T: Service<http::Request<Body>, Response = http::Response<B>> + Send + 'static,
    T::Error: Into<StdError>,
    T::Future: Send,
    B: hyper::body::Body<Error: Into<StdError>> + Send + 'static,
{
    async fn call(&mut self, request: Payload) -> Result<Payload> {
        let [first, second, third, fourth] = to_words(request);
        let request = Request::new(Words { first, second, third, fourth });
        self.0.ready().await.map_err(|error| anyhow!(error.into()))?;
        let path = PathAndQuery::from_static("/compare.Echo/Echo");
        let response = self.0.unary(request, path, ProstCodec::default()).await?;
        let Words { first, second, third, fourth } = response.into_inner();
        Ok(from_words([first, second, third, fourth]))
    }
}

async fn channel(address: &str) -> Result<Client<Channel>> {
    let endpoint = Channel::from_shared(format!("http://{address}"))?.tcp_nodelay(true);
    let endpoint =
        endpoint.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW);
    Ok(Client(Grpc::new(endpoint.connect().await?)))
}

async fn direct(address: &str) -> Result<Client<Direct>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(Client(Grpc::with_origin(Direct(sender), format!("http://{address}").parse()?)))
}

fn call<C: Caller + Clone>(tonic: &Tonic, connect: impl AsyncFn(&str) -> Result<C>) -> Result<()> {
    let Tonic { options, connections, .. } = tonic;
    let runtime = options.runtime_on(options.peer.core)?;
    let address = tasks::announced(&options.peer.dir)?;
    let clients = (0..*connections).map(|_| runtime.block_on(connect(&address)));
    options.call(&runtime, &clients.collect::<Result<Vec<_>>>()?, "0.14, with prost")
}

fn main() -> Result<()> {
    let tonic = Tonic::parse();
    match (tonic.options.peer.server, tonic.direct) {
        (true, _) => tonic.options.serve(serve(tonic.options.peer.dir.clone())),
        (false, true) => call(&tonic, direct),
        (false, false) => call(&tonic, channel),
    }
}
