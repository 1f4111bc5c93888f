//! A camera pipeline in which no frame is copied on its host. The camera lends each frame to every stage,
//! and the stages pass on small notes. A repeater takes the frames to other hosts.
//!
//! ```sh
//! camera() { cargo run --features tokio --example camera "$@"; }
//! camera capture shm://camera &
//! camera detect shm://detector shm://camera &
//! camera show shm://camera shm://detector &
//! camera repeat 'tcp://*:7471' shm://camera
//! ```

mod stages;

use std::error::Error;
use std::time::Duration;

use sidelane::handle::{Handle, Topic};
use sidelane::{Config, ListenOptions, TopicOptions};
use tokio::signal::unix::{SignalKind, signal};

/// For a server to make way for its successor.
const PATIENCE: Duration = Duration::from_secs(60);

type Outcome = Result<(), Box<dyn Error>>;

/// Runs a stage that publishes `topic` at `address`, until SIGTERM.
async fn serve(
    handle: &Handle,
    (address, topic): (&str, &str),
    stage: impl AsyncFnOnce(&Topic) -> sidelane::Result<()>,
) -> Outcome {
    let mut terminate = signal(SignalKind::terminate())?;
    let topic = handle.topic(topic, TopicOptions::new().history(1).refuse_hold())?;
    let acceptor = handle.listen_with(address, &ListenOptions::new().wait_for_address(PATIENCE))?;
    println!("listening on {}", acceptor.address());
    tokio::spawn(async move {
        while let Ok(subscriber) = acceptor.accept().await {
            // A connection stays open for as long as somebody has it.
            tokio::spawn(async move { while let Ok(Some(_)) = subscriber.recv().await {} });
        }
    });
    tokio::select! {
        outcome = stage(&topic) => outcome?,
        _ = terminate.recv() => {}
    }
    // The topic is still open, so that its subscribers move to the successor rather than end.
    Ok(handle.drain(PATIENCE).await?)
}

#[tokio::main]
async fn main() -> Outcome {
    let handle = &Handle::on_tokio(&Config::from_env()?)?;
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["capture", at] => {
            serve(handle, (at, "frames"), async |out| stages::capture(handle, out).await).await
        }
        ["detect", at, from] => {
            serve(handle, (at, "notes"), async |out| stages::detect(handle, from, out).await).await
        }
        ["repeat", at, from] => {
            serve(handle, (at, "frames"), async |out| stages::repeat(handle, from, out).await).await
        }
        ["show", camera, detector] => Ok(stages::show(handle, camera, detector).await?),
        _ => Err("usage: camera capture ADDRESS | detect ADDRESS CAMERA | repeat ADDRESS CAMERA \
                  | show CAMERA DETECTOR"
            .into()),
    }
}
