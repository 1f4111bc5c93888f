//! One side of a round trip between two Tokio tasks that sleep while they wait.

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use sidelane::handle::{Connection, Handle};
use sidelane::{Config, ConnectOptions};
use sidelane_peers::payload::Pattern;
use sidelane_peers::peer::{CONNECT_TIMEOUT, Options, pin, wait_for};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

#[derive(Parser)]
struct Tokio {
    #[command(flatten)]
    peer: Options,
    /// Use a Unix socket, and not Sidelane
    #[arg(long)]
    unix: bool,
    /// Use the multi-threaded runtime, with one worker
    #[arg(long)]
    threaded: bool,
}

enum Link {
    Sidelane(Connection),
    Unix(UnixStream),
}

impl Link {
    async fn open(peer: &Options, is_unix: bool) -> Result<Self> {
        let path = peer.dir.join("socket");
        if is_unix && peer.server {
            return Ok(Self::Unix(UnixListener::bind(path)?.accept().await?.0));
        } else if is_unix {
            let connect = || Ok(std::os::unix::net::UnixStream::connect(&path).ok());
            let stream = wait_for("the server's socket", connect)?;
            stream.set_nonblocking(true)?;
            return Ok(Self::Unix(UnixStream::from_std(stream)?));
        }
        let (handle, address) =
            (Handle::on_tokio(&Config::default())?, format!("shm://{}", path.display()));
        Ok(Self::Sidelane(match peer.server {
            true => handle.listen(address)?.accept().await?,
            false => {
                let patient = ConnectOptions::new().wait_for_listener(CONNECT_TIMEOUT);
                handle.connect_with(address, &patient).await?
            }
        }))
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Sidelane(connection) => Ok(connection.send(bytes).await?),
            Self::Unix(stream) => Ok(stream.write_all(bytes).await?),
        }
    }

    /// Whether the next payload has this number. `room` is longer than a payload, so that Tokio
    /// knows from a short read that the socket is empty, and spares itself another.
    async fn receive(&mut self, room: &mut [u8], pattern: Pattern, sequence: u64) -> Result<bool> {
        Ok(match self {
            Self::Sidelane(connection) => pattern
                .holds(&connection.recv().await?.context("the other side has gone")?, sequence),
            Self::Unix(stream) => {
                let len = stream.read(room).await?;
                pattern.holds(&room[..len], sequence)
            }
        })
    }
}

/// A payload numbered 0 ends the run.
async fn run(peer: Options, mut link: Link) -> Result<(Link, Value)> {
    let pattern = Pattern::new(peer.size, true);
    let (mut payload, mut room, mut sequence) = (vec![0; peer.size], vec![0; 2 * peer.size], 1);
    if peer.server {
        while link.receive(&mut room, pattern, sequence).await? {
            pattern.fill(&mut payload, sequence);
            link.send(&payload).await?;
            sequence += 1;
        }
        return Ok((link, Value::Null));
    }
    let mut mean = 0.0;
    for _warm_up_then_measure in 0..2 {
        let (start, first) = (std::time::Instant::now(), sequence);
        while start.elapsed().as_millis() < peer.milliseconds.into() {
            pattern.fill(&mut payload, sequence);
            link.send(&payload).await?;
            ensure!(link.receive(&mut room, pattern, sequence).await?, "a payload was wrong");
            sequence += 1;
        }
        mean = start.elapsed().as_nanos() as f64 / (sequence - first) as f64;
    }
    pattern.fill(&mut payload, 0);
    link.send(&payload).await?;
    Ok((link, json!({ "messages_per_s": 1e9 / mean, "round_trip_ns": { "mean": mean } })))
}

fn main() -> Result<()> {
    let Tokio { peer, unix, threaded } = Tokio::parse();
    pin(peer.core)?;
    let mut builder = match threaded {
        true => tokio::runtime::Builder::new_multi_thread(),
        false => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = builder.worker_threads(1).enable_io().build()?;
    let (link, mut kept) = (runtime.block_on(Link::open(&peer, unix))?, None);
    peer.on_cue(if unix { "Tokio" } else { "" }, || {
        let (link, figures) = runtime.block_on(runtime.spawn(run(peer.clone(), link)))??;
        kept = Some(link);
        Ok(figures)
    })
}
