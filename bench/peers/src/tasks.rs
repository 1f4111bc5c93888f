//! Calls from many Tokio tasks at once, to a server that starts a task for each.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::payload::Pattern;
use crate::peer::{self, pin, wait_for};

const TASKS: usize = 256;

/// A request, which comes back as its response.
pub type Payload = [u8; 32];

/// What one task makes its calls with.
pub trait Caller: Send + 'static {
    fn call(&mut self, request: Payload) -> impl Future<Output = Result<Payload>> + Send;
}

#[derive(Args, Clone)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    pub peer: peer::Options,
    /// Use the multi-threaded runtime, with one worker
    #[arg(long)]
    pub threaded: bool,
}

impl Options {
    /// Pins this thread, and with it those that it starts.
    pub fn runtime_on(&self, core: usize) -> Result<Runtime> {
        pin(core)?;
        let mut builder =
            if self.threaded { Builder::new_multi_thread() } else { Builder::new_current_thread() };
        Ok(builder.worker_threads(1).enable_all().build()?)
    }

    /// Serves in the background until the process ends.
    pub fn start_server(
        &self,
        core: usize,
        server: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let options = self.clone();
        std::thread::spawn(move || {
            let serve = |runtime: Runtime| runtime.block_on(runtime.spawn(server))?;
            if let Err(error) = options.runtime_on(core).and_then(serve) {
                eprintln!("{error:#}");
                std::process::exit(1);
            }
        });
    }

    /// The life of a server's process.
    pub fn serve(&self, server: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        self.start_server(self.peer.core, server);
        self.peer.on_cue("", || Ok(Value::Null))
    }

    /// The life of a client's process. The tasks share out clones of `callers`.
    pub fn call(
        &self,
        runtime: &Runtime,
        callers: &[impl Caller + Clone],
        about: &str,
    ) -> Result<()> {
        ensure!(self.peer.size == size_of::<Payload>(), "these calls are of 32 bytes");
        let length = Duration::from_millis(self.peer.milliseconds);
        self.peer.on_cue(about, || {
            let _warm_up = runtime.block_on(rate(callers, length))?;
            Ok(json!({ "messages_per_s": runtime.block_on(rate(callers, length))? }))
        })
    }
}

async fn rate(callers: &[impl Caller + Clone], length: Duration) -> Result<f64> {
    let (is_over, start) = (Arc::new(AtomicBool::new(false)), Instant::now());
    let mut tasks = JoinSet::new();
    for (task, caller) in callers.iter().cycle().take(TASKS).enumerate() {
        tasks.spawn(keep_calling(caller.clone(), task as u64, is_over.clone()));
    }
    tokio::time::sleep(length).await;
    is_over.store(true, Ordering::Relaxed);
    let calls: u64 = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
    Ok(calls as f64 / start.elapsed().as_secs_f64())
}

/// Counts its calls. No two tasks send the same bytes, so a response that goes astray is noticed.
async fn keep_calling(mut caller: impl Caller, task: u64, is_over: Arc<AtomicBool>) -> Result<u64> {
    let (pattern, mut calls) = (Pattern::new(size_of::<Payload>(), true), 0);
    while !is_over.load(Ordering::Relaxed) {
        let (mut request, sequence) = (Payload::default(), calls * TASKS as u64 + task);
        pattern.fill(&mut request, sequence);
        ensure!(pattern.holds(&caller.call(request).await?, sequence), "a response was wrong");
        calls += 1;
    }
    Ok(calls)
}

/// A payload as the four numbers of a typed message.
pub fn to_words(payload: Payload) -> [u64; 4] {
    std::array::from_fn(|at| u64::from_le_bytes(payload.as_chunks().0[at]))
}

pub fn from_words(words: [u64; 4]) -> Payload {
    let mut payload = Payload::default();
    payload.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    payload
}

/// Tells the client where the server listens.
pub fn announce(dir: &Path, address: SocketAddr) -> Result<()> {
    Ok(std::os::unix::fs::symlink(address.to_string(), dir.join("address"))?)
}

pub fn announced(dir: &Path) -> Result<String> {
    let link = wait_for("the server's address", || Ok(dir.join("address").read_link().ok()))?;
    Ok(link.display().to_string())
}
