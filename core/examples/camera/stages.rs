//! The stages. A frame begins with its time, by which notes refer to it.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use sidelane::handle::{Handle, Subscription, Topic, Update};
use sidelane::{ConnectOptions, Error, KeptMessage, Lag, Result, SubscribeOptions};

const STAMP: usize = 16;
const PIXELS: usize = 320 * 240;
/// How many frames, and how many notes, the screen keeps while it waits for their other halves.
const KEPT: usize = 8;

/// Starts with the newest message, never falls behind, and outlives the publisher.
async fn follow(handle: &Handle, address: &str, topic: &str) -> Result<Subscription> {
    let publisher = handle.connect_with(address, &ConnectOptions::new().reconnect()).await?;
    let options = SubscribeOptions::new(Lag::Latest).start_at_latest().wait_for_topic();
    publisher.subscribe_with(topic, &options).await
}

async fn next(subscription: &Subscription) -> Result<KeptMessage> {
    loop {
        match subscription.recv().await?.ok_or(Error::Closed)? {
            Update::Message { message, .. } if message.len() >= STAMP => return Ok(message),
            Update::Restarted { .. } => println!("a publisher has restarted"),
            _ => {}
        }
    }
}

fn brightest(frame: &[u8]) -> usize {
    let pixels = frame[STAMP..].iter().enumerate();
    pixels.max_by_key(|(_, value)| **value).map_or(0, |(at, _)| at)
}

/// Writes each frame where its readers will find it. The scene is one moving spot.
pub async fn capture(handle: &Handle, frames: &Topic) -> Result<()> {
    for spot in (0..PIXELS).cycle() {
        let mut frame = handle.alloc(STAMP + PIXELS).await?;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        frame[..STAMP].copy_from_slice(&time.to_le_bytes());
        frame[STAMP..].fill(0);
        frame[STAMP + spot] = u8::MAX;
        frames.publish_buf(frame).await?;
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
    Ok(())
}

/// Reads frames in place, and publishes where the spot is.
pub async fn detect(handle: &Handle, camera: &str, notes: &Topic) -> Result<()> {
    let frames = follow(handle, camera, "frames").await?;
    loop {
        let frame = next(&frames).await?;
        notes.publish(&[&frame[..STAMP], &brightest(&frame).to_le_bytes()].concat()).await?;
    }
}

/// Forwards frames: with one copy if they came over shared memory, and otherwise with none.
pub async fn repeat(handle: &Handle, camera: &str, out: &Topic) -> Result<()> {
    let frames = follow(handle, camera, "frames").await?;
    loop {
        out.publish_buf(next(&frames).await?).await?;
    }
}

/// Puts each note together with its frame, whichever of them comes first.
pub async fn show(handle: &Handle, camera: &str, detector: &str) -> Result<()> {
    let frames = follow(handle, camera, "frames").await?;
    let notes = follow(handle, detector, "notes").await?;
    let mut kept: [VecDeque<KeptMessage>; 2] = Default::default();
    loop {
        let (side, message) = tokio::select! {
            frame = next(&frames) => (0, frame?),
            note = next(&notes) => (1, note?),
        };
        if let Some(other) = kept[1 - side].iter().find(|kept| kept[..STAMP] == message[..STAMP]) {
            let (frame, note) = if side == 0 { (&message, other) } else { (other, &message) };
            let spot = note.last_chunk().map_or(0, |spot| usize::from_le_bytes(*spot));
            println!("spot at {spot}: {:?}", frame[STAMP..].get(spot));
        }
        kept[side].push_front(message);
        kept[side].truncate(KEPT);
    }
}
