//! A market-data feed with two subscribers: a recorder that must have every quote, and a screen that
//! is far too slow, and so skips ahead without holding anyone up.
//!
//! `cargo run --example market_data [ADDRESS]`

use std::thread;
use std::time::Duration;

use sidelane::{
    Config, Context, Endpoint, Error, Event, Handler, Idle, Lag, Policy, Runtime, TopicId,
    TopicOptions,
};

const QUOTES: u64 = 20_000;

#[derive(Default)]
struct Feed {
    topic: Option<TopicId>,
    subscribers: usize,
    published: u64,
    is_held: bool,
}

impl Handler for Feed {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        self.topic = Some(cx.topic("quotes", TopicOptions::new().backlog(256))?);
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Joined { .. } => self.subscribers += 1,
            Event::TopicReady { .. } | Event::PoolReady => self.is_held = false,
            _ => {}
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let Some(topic) = self.topic.filter(|_| self.subscribers == 2 && !self.is_held) else {
            return 0;
        };
        let price = 10_000 + self.published % 50;
        match cx.publish(topic, &price.to_le_bytes()) {
            Ok(sequence) => self.published = sequence,
            Err(Error::Full | Error::PoolEmpty) => self.is_held = true,
            Err(error) => panic!("{error}"),
        }
        if self.published == QUOTES {
            for one in cx.subscribers(topic) {
                println!(
                    "feed: {:?} has {} waiting, and has missed {}",
                    one.lag, one.waiting, one.missed
                );
            }
            cx.close_topic(topic);
            self.topic = None;
        }
        1
    }
}

/// Returns how many quotes it got, and how many it missed.
fn follow(
    config: &Config,
    address: &str,
    lag: Lag,
    pause: Duration,
) -> sidelane::Result<(u64, u64)> {
    let mut endpoint = Endpoint::new(config)?;
    let feed = endpoint.connect(address)?;
    endpoint.subscribe(feed, "quotes", lag)?;
    let (mut got, mut missed, mut is_over) = (0, 0, false);
    while !is_over {
        endpoint.wait(None);
        endpoint.poll(|_, event| match event {
            Event::Published { .. } => {
                got += 1;
                thread::sleep(pause);
            }
            Event::Missed { sequences, .. } => missed += sequences.end - sequences.start,
            Event::Unsubscribed { .. } => is_over = true,
            _ => {}
        });
    }
    Ok((got, missed))
}

fn main() -> sidelane::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://market-data".into());
    // So that it runs anywhere. A real feed would name its core, and spin.
    let config =
        Config::builder().idle(Idle::Sleep).pinning(Policy::Off).ring(16 << 10).env().build()?;
    let feed = Runtime::start(&config, |_| Feed::default())?;
    let address = feed.listen(address)?.address().to_string();

    thread::scope(|scope| {
        let recorder = scope.spawn(|| follow(&config, &address, Lag::Hold, Duration::ZERO));
        let screen = scope.spawn(|| follow(&config, &address, Lag::Skip, Duration::from_millis(1)));
        for (name, subscriber) in [("recorder", recorder), ("screen", screen)] {
            let (got, missed) = subscriber.join().expect("it does not panic")?;
            println!("{name}: got {got}, missed {missed}");
        }
        feed.shutdown()
    })
}
