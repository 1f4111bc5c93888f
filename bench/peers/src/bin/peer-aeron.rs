//! One side of Aeron IPC: an exclusive publication, and the image of the other side's.

use std::ffi::CString;

use anyhow::Result;
use clap::Parser;
use rusteron_client::{
    Aeron, AeronBufferClaim, AeronContext, AeronExclusivePublication, AeronImage, AeronOfferError,
    Handlers,
};
use sidelane_peers::link::{POLL_LIMIT, Receiver, Sender};
use sidelane_peers::peer::{Options, pin, wait_for};

/// The largest that Aeron allows.
const MTU: usize = 65504;
const FRAME_HEADER: usize = 32;

#[derive(Parser)]
struct Settings {
    #[command(flatten)]
    peer: Options,
    /// The length of a term, a power of two of at least eight messages
    #[arg(long, default_value = "16m")]
    term: String,
}

/// Writes in place, which a message that fits one frame allows.
struct Claimer {
    publication: AeronExclusivePublication,
    claim: AeronBufferClaim,
}

/// Lets Aeron copy a message into fragments.
struct Offerer {
    publication: AeronExclusivePublication,
    buffer: Vec<u8>,
    /// A refused message is offered again, and need not be written again.
    is_filled: bool,
}

struct Frames(AeronImage);

/// Joins fragments, with the one copy that Aeron's own assembler makes.
struct Assembler {
    image: AeronImage,
    message: Vec<u8>,
    size: usize,
}

#[cold]
fn refused(error: AeronOfferError) -> bool {
    assert!(error.is_retryable(), "cannot publish: {error}");
    false
}

impl Sender for Claimer {
    #[inline(always)]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if let Err(error) = self.publication.try_claim(size, &self.claim) {
            return refused(error);
        }
        fill(self.claim.data());
        self.claim.commit().expect("a claim can be committed");
        true
    }
}

impl Sender for Offerer {
    #[inline(always)]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        if !self.is_filled {
            fill(&mut self.buffer[..size]);
        }
        let is_sent = self.publication.offer(&self.buffer[..size]).map_or_else(refused, |_| true);
        self.is_filled = !is_sent;
        is_sent
    }
}

impl Receiver for Frames {
    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        self.0.poll_fn(|bytes, _| each(bytes), POLL_LIMIT).expect("the image is open") as usize
    }
}

impl Receiver for Assembler {
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        let mut whole = 0;
        let join = |fragment: &[u8], _| {
            self.message.extend_from_slice(fragment);
            if self.message.len() >= self.size {
                each(&self.message);
                self.message.clear();
                whole += 1;
            }
        };
        self.image.poll_fn(join, POLL_LIMIT).expect("the image is open");
        whole
    }
}

fn main() -> Result<()> {
    let Settings { peer, term } = Settings::parse();
    pin(peer.core)?;
    let context = AeronContext::new()?;
    context.set_dir(&CString::new(peer.dir.join("aeron").as_os_str().as_encoded_bytes())?)?;
    context.set_pre_touch_mapped_memory(true)?;
    // A conductor with a thread of its own would interrupt the one that is measured.
    context.set_use_conductor_agent_invoker(true)?;
    let aeron = Aeron::new(&context)?;
    aeron.start()?;

    let channel = CString::new(format!("aeron:ipc?term-length={term}|mtu={MTU}"))?;
    let (ours, theirs) = if peer.server { (2, 1) } else { (1, 2) };
    let adding = aeron.async_add_exclusive_publication(&channel, ours)?;
    let publication = wait_for("the publication", || {
        aeron.main_do_work()?;
        Ok(adding.poll()?)
    })?;
    let subscribe = || {
        let adding =
            aeron.async_add_subscription(c"aeron:ipc", theirs, Handlers::NONE, Handlers::NONE)?;
        let subscription = wait_for("the subscription", || {
            aeron.main_do_work()?;
            Ok(adding.poll()?)
        })?;
        let image = wait_for("the other side", || {
            aeron.main_do_work()?;
            Ok(subscription.image_at_index(0).filter(|_| publication.is_connected()))
        })?;
        anyhow::Ok((subscription, image))
    };
    let (_subscription, image) = subscribe()?;

    let (about, size) = (format!("version {}", Aeron::version_text()), peer.size);
    let claim = AeronBufferClaim::new_zeroed_on_stack();
    if let Some(count) = peer.subscribers.filter(|_| peer.server) {
        let (_subscriptions, images): (Vec<_>, Vec<_>) =
            (1..count).map(|_| subscribe()).collect::<Result<_>>()?;
        peer.run_subscribers(images.into_iter().chain([image]).map(Frames).collect(), &about)
    } else if peer.subscribers.is_some() {
        let mut claimer = Claimer { publication, claim };
        let publish =
            |message: &[u8], _| claimer.try_send(size, |space| space.copy_from_slice(message));
        peer.run_publisher(publish, &about)
    } else if size + FRAME_HEADER <= MTU {
        peer.run((Claimer { publication, claim }, Frames(image)), &about)
    } else {
        let offerer = Offerer { publication, buffer: vec![1; size], is_filled: false };
        peer.run((offerer, Assembler { image, message: Vec::with_capacity(size), size }), &about)
    }
}
