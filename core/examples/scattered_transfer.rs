//! Pulls 10,000 scattered blocks of a peer's cache straight into a `Vec`, as one operation.
//!
//! `cargo run --release --example scattered_transfer [ADDRESS]`

use indicatif::{ProgressBar, ProgressStyle};
use sidelane::{
    Address, Config, Context, Endpoint, Error, Event, Handler, Hello, Idle, Piece, Policy, Rights,
    Runtime, Transport, Window,
};

const BLOCKS: usize = 10_000;
const BLOCK: usize = 4096;

/// The owner of the cache only opens it. It runs no code for the transfer.
struct Owner(Window);

impl Handler for Owner {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        if let Event::Request(request) = event {
            drop(cx.accept_with(request, &Hello::new().window(&self.0)));
        }
    }
}

/// Where in the cache each block is.
fn place_of(block: usize) -> usize {
    block * 7919 % BLOCKS * BLOCK
}

fn open_cache(transport: Transport) -> sidelane::Result<Window> {
    let mut bytes = vec![0; BLOCKS * BLOCK];
    (0..BLOCKS).for_each(|block| bytes[place_of(block)..][..BLOCK].fill(block as u8));
    if transport != Transport::Shm {
        return Ok(Window::adopt(bytes, Rights::READ)?);
    }
    // Another process can map only memory that was made for sharing.
    let window = Window::new(bytes.len(), Rights::READ)?;
    window.write(0, &bytes).map(|()| window)
}

fn pull(config: &Config, address: &Address) -> sidelane::Result<Vec<u8>> {
    let tensor = Window::adopt(vec![0_u8; BLOCKS * BLOCK], Rights::NONE)?;
    let piece = |block| Piece { local: block * BLOCK, remote: place_of(block), len: BLOCK };
    let pieces: Vec<Piece> = (0..BLOCKS).map(piece).collect();
    let style = ProgressStyle::with_template("{wide_bar} {bytes} at {bytes_per_sec}");
    let bar = ProgressBar::new(tensor.size() as u64).with_style(style.expect("it is valid"));

    let mut endpoint = Endpoint::new(config)?;
    let (conn, mut outcome) = (endpoint.connect(address)?, None);
    while outcome.is_none() {
        endpoint.wait(None);
        endpoint.poll(|endpoint, event| match event {
            Event::Connected { window: Some(cache), .. } => {
                outcome = endpoint.read_many(&cache, &tensor, &pieces, 1).err().map(Err);
            }
            Event::Transferred { result, .. } => outcome = Some(result),
            Event::Closed { reason, .. } => outcome = Some(Err(Error::Disconnected(reason.into()))),
            _ => {}
        });
        bar.set_position(endpoint.transfer_progress(conn, 1).unwrap_or(0) as u64);
    }
    bar.finish();
    outcome.transpose()?;
    Ok(tensor.into_memory()?)
}

fn main() -> sidelane::Result<()> {
    let address: Address = std::env::args().nth(1).unwrap_or("shm://cache".into()).parse()?;
    let config = Config::builder().idle(Idle::Sleep).pinning(Policy::Off).env().build()?;
    let cache = open_cache(address.transport())?;
    let owner = Runtime::start(&config, move |_| Owner(cache.clone()))?;

    let tensor = pull(&config, owner.listen(&address)?.address())?;
    let is_right = |(block, bytes): &(usize, &[u8])| **bytes == [*block as u8; BLOCK];
    println!(
        "{} of {BLOCKS} blocks are right",
        tensor.chunks(BLOCK).enumerate().filter(is_right).count()
    );
    owner.shutdown()
}
