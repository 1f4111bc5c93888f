//! One side of calls from many Tokio tasks: through handles, or through Tokio's own channels.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use sidelane::Config;
use sidelane::handle::{Connection, Handle};
use sidelane::typed::{Method, Server};
use sidelane_peers::tasks::{self, Caller, Options, Payload, from_words, to_words};
use tokio::sync::{mpsc, oneshot};

const ECHO: Method<[u64; 4], [u64; 4]> = Method::new("compare.echo");
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Tasks {
    #[command(flatten)]
    options: Options,
    /// Make typed calls over TCP, and not plain ones over shared memory
    #[arg(long)]
    typed: bool,
    /// Use Tokio's channels, to a runtime on this core that the client's process runs too
    #[arg(long, value_name = "CORE", conflicts_with = "typed")]
    channels_to: Option<usize>,
}

#[derive(Clone)]
struct Plain(Connection);

impl Caller for Plain {
    async fn call(&mut self, request: Payload) -> Result<Payload> {
        Ok(self.0.call(0, &request, TIMEOUT).await?[..].try_into()?)
    }
}

#[derive(Clone)]
struct Typed(Connection);

impl Caller for Typed {
    async fn call(&mut self, request: Payload) -> Result<Payload> {
        Ok(from_words(self.0.call_typed(ECHO, &to_words(request), TIMEOUT).await?))
    }
}

type Request = (Payload, oneshot::Sender<Payload>);

#[derive(Clone)]
struct Channels(mpsc::UnboundedSender<Request>);

impl Caller for Channels {
    async fn call(&mut self, request: Payload) -> Result<Payload> {
        let (responder, response) = oneshot::channel();
        self.0.send((request, responder)).ok().context("the server has gone")?;
        Ok(response.await?)
    }
}

async fn serve_channels(mut requests: mpsc::UnboundedReceiver<Request>) -> Result<()> {
    let mut batch = Vec::new();
    while requests.recv_many(&mut batch, 256).await > 0 {
        for (request, responder) in batch.drain(..) {
            tokio::spawn(async move { responder.send(request) });
        }
    }
    Ok(())
}

async fn serve_plain(address: String) -> Result<()> {
    let connection = Handle::on_tokio(&Config::default())?.listen(address)?.accept().await?;
    while let Ok(Some(call)) = connection.next_call().await {
        tokio::spawn(async move { call.respond(&call).await });
    }
    Ok(())
}

async fn serve_typed(dir: PathBuf) -> Result<()> {
    let acceptor = Handle::on_tokio(&Config::default())?.listen("tcp://127.0.0.1:0")?;
    tasks::announce(&dir, acceptor.address().to_string().trim_start_matches("tcp://").parse()?)?;
    Ok(Server::new().method(ECHO, async |words, _| Ok(words)).serve(acceptor).await?)
}

async fn connect(address: String) -> Result<Connection> {
    let patient =
        sidelane::ConnectOptions::new().wait_for_listener(sidelane_peers::peer::CONNECT_TIMEOUT);
    Ok(Handle::on_tokio(&Config::default())?.connect_with(address, &patient).await?)
}

fn main() -> Result<()> {
    let Tasks { options, typed, channels_to } = Tasks::parse();
    let (dir, core) = (options.peer.dir.clone(), options.peer.core);
    let socket = format!("shm://{}", dir.join("socket").display());
    if options.peer.server {
        return match (channels_to, typed) {
            (Some(_), _) => options.serve(async { Ok(()) }),
            (None, true) => options.serve(serve_typed(dir)),
            (None, false) => options.serve(serve_plain(socket)),
        };
    }
    let runtime = options.runtime_on(core)?;
    if let Some(server_core) = channels_to {
        let (sender, requests) = mpsc::unbounded_channel();
        options.start_server(server_core, serve_channels(requests));
        options.call(&runtime, &[Channels(sender)], "mpsc and oneshot, between two threads")
    } else if typed {
        let address = format!("tcp://{}", tasks::announced(&dir)?);
        options.call(&runtime, &[Typed(runtime.block_on(connect(address))?)], "")
    } else {
        options.call(&runtime, &[Plain(runtime.block_on(connect(socket))?)], "")
    }
}
