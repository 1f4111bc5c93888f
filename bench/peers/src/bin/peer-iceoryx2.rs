//! One side of iceoryx2: a publish-subscribe service each way, written and read in place.

use std::mem::MaybeUninit;

use anyhow::{Context, Result};
use clap::Parser;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::port::update_connections::UpdateConnections;
use iceoryx2::prelude::*;
use iceoryx2::sample_mut_uninit::SampleMutUninit;
use sidelane_peers::link::{POLL_LIMIT, Receiver, Sender};
use sidelane_peers::peer::{Options, pin, wait_for};

#[derive(Parser)]
struct Settings {
    #[command(flatten)]
    peer: Options,
    /// Samples that can wait for the subscriber
    #[arg(long, default_value_t = 1)]
    queue: usize,
    /// Borrow the next sample while the last one is on its way
    #[arg(long)]
    loan_ahead: bool,
    /// Of payloads, in bytes
    #[arg(long, default_value_t = 8)]
    alignment: usize,
}

struct Outlet {
    publisher: Publisher<ipc::Service, [u8], ()>,
    subscribers: usize,
    loans_ahead: bool,
    next: Option<SampleMutUninit<ipc::Service, [MaybeUninit<u8>], ()>>,
}

struct Inlet {
    subscriber: Subscriber<ipc::Service, [u8], ()>,
    limit: usize,
}

impl Sender for Outlet {
    #[inline(always)]
    #[allow(unsafe_code)]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let loan = || self.publisher.loan_slice_uninit(size).expect("a sample is free");
        // SAFETY: shared memory starts as zeroes, and any bytes are valid. The safe way would write
        // every payload twice.
        let mut sample = unsafe { self.next.take().unwrap_or_else(loan).assume_init() };
        fill(sample.payload_mut());
        let reached = sample.send().expect("a sample can be sent");
        assert!(reached == self.subscribers, "a subscriber is missing");
        if self.loans_ahead {
            self.next = Some(loan());
        }
        true
    }
}

impl Receiver for Inlet {
    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        for found in 0..self.limit {
            match self.subscriber.receive().expect("the service is open") {
                Some(sample) => each(sample.payload()),
                None => return found,
            }
        }
        self.limit
    }
}

fn main() -> Result<()> {
    let Settings { peer, queue, loan_ahead, alignment } = Settings::parse();
    pin(peer.core)?;
    set_log_level(LogLevel::Error);
    // Its files in /dev/shm then begin with the directory's name, and are removed with it.
    let mut config = Config::default();
    let name = peer.dir.file_name().context("the directory has no name")?;
    config.global.prefix = FileName::new(name.as_encoded_bytes())?;
    config.global.set_root_path(&Path::new(peer.dir.as_os_str().as_encoded_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    let service = |name: &str, subscribers| -> Result<_> {
        Ok(node
            .service_builder(&name.try_into()?)
            .publish_subscribe::<[u8]>()
            .payload_alignment(Alignment::new(alignment).context("not a power of two")?)
            .max_publishers(1)
            .max_subscribers(subscribers)
            .history_size(0)
            .subscriber_max_buffer_size(queue)
            .subscriber_max_borrowed_samples(1)
            .enable_safe_overflow(false)
            .open_or_create()?)
    };
    let count = peer.subscribers.unwrap_or(1);
    let (questions, answers) = (service("questions", count)?, service("answers", 1)?);
    let (our_readers, their_readers) = if peer.server { (1, count) } else { (count, 1) };
    let (ours, theirs) = if peer.server { (answers, questions) } else { (questions, answers) };
    let subscribers = (0..their_readers).map(|_| theirs.subscriber_builder().create());
    let subscribers = subscribers.collect::<Result<Vec<_>, _>>()?;
    let publisher = ours
        .publisher_builder()
        .initial_max_slice_len(peer.size)
        .max_loaned_samples(1)
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        .create()?;
    wait_for("the other side", || {
        let is_complete = ours.dynamic_config().number_of_subscribers() == our_readers
            && theirs.dynamic_config().number_of_publishers() == 1;
        Ok(is_complete.then_some(()))
    })?;
    publisher.update_connections()?;
    subscribers.iter().try_for_each(Subscriber::update_connections)?;

    let mut outlet =
        Outlet { publisher, subscribers: our_readers, loans_ahead: loan_ahead, next: None };
    let limit = if peer.stream { POLL_LIMIT } else { 1 };
    let mut inlets =
        Vec::from_iter(subscribers.into_iter().map(|subscriber| Inlet { subscriber, limit }));
    let about = concat!("version ", env!("ICEORYX2_VERSION"));
    match peer.subscribers {
        None => peer.run((outlet, inlets.remove(0)), about),
        Some(_) if peer.server => peer.run_subscribers(inlets, about),
        Some(_) => {
            let publish = |message: &[u8], _| {
                outlet.try_send(peer.size, |space| space.copy_from_slice(message))
            };
            peer.run_publisher(publish, about)
        }
    }
}
