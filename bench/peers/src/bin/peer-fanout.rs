//! A publisher, or its eight subscribers, which share one core and so one thread.
//!
//! The figure is the publisher's time for each message: the poll that takes the last one's buffer
//! back, the allocation and the publishing. Filling, and waiting for the subscribers, are left out.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use sidelane::{Config, ConnectOptions, Endpoint, Event, Lag, TopicId, TopicOptions};
use sidelane_peers::clock::Clock;
use sidelane_peers::payload::Pattern;
use sidelane_peers::peer::{CONNECT_TIMEOUT, Options, pin};

const SUBSCRIBERS: usize = 8;
/// Long enough for all of them to take a message.
const PAUSE_NS: u64 = 20_000;

#[derive(Parser)]
struct Fanout {
    #[command(flatten)]
    peer: Options,
}

fn subscribe(peer: &Options, address: &str) -> Result<()> {
    let (config, pattern) =
        ("pool.size = '2MiB'".parse::<Config>()?, Pattern::new(peer.size, false));
    let mut endpoints = Vec::new();
    for _ in 0..SUBSCRIBERS {
        let mut endpoint = Endpoint::new(&config)?;
        let conn = endpoint
            .connect_with(address, &ConnectOptions::new().wait_for_listener(CONNECT_TIMEOUT))?;
        endpoint.subscribe(conn, "topic", Lag::Hold)?;
        let (start, mut has_joined) = (Instant::now(), false);
        while !has_joined {
            ensure!(start.elapsed() < CONNECT_TIMEOUT, "gave up waiting for the publisher");
            endpoint.poll(|_, event| has_joined |= matches!(event, Event::Subscribed { .. }));
        }
        endpoints.push(endpoint);
    }
    peer.on_cue("", || {
        let mut ended = 0;
        while ended < SUBSCRIBERS {
            for endpoint in &mut endpoints {
                endpoint.poll(|_, event| match event {
                    Event::Published { sequence, message, .. } => {
                        assert!(pattern.holds(&message, sequence), "a payload was wrong");
                    }
                    Event::Unsubscribed { .. } => ended += 1,
                    _ => {}
                });
            }
        }
        Ok(Value::Null)
    })
}

/// Gives the mean cost. A message for which a subscriber had no room waits, and is paid for later.
fn spell(endpoint: &mut Endpoint, topic: TopicId, peer: &Options, next: &mut u64) -> Result<f64> {
    let (clock, pattern) = (Clock::new(), Pattern::new(peer.size, false));
    let (end, first, mut spent) =
        (Instant::now() + Duration::from_millis(peer.milliseconds), *next, 0);
    while Instant::now() < end {
        let began = clock.now();
        endpoint.poll(|_, _| {});
        if let Ok(mut buf) = endpoint.alloc(peer.size) {
            let filling = clock.now();
            pattern.fill(&mut buf, *next);
            let filled = clock.now();
            if endpoint.publish_buf(topic, buf).is_ok() {
                *next += 1;
                spent += filling - began + clock.now() - filled;
            }
        }
        let resumes_at = clock.now() + PAUSE_NS;
        while clock.now() < resumes_at {}
    }
    ensure!(*next > first, "nothing was published");
    Ok(spent as f64 / (*next - first) as f64)
}

fn publish(peer: &Options, address: &str) -> Result<()> {
    let mut endpoint = Endpoint::new(&Config::default())?;
    let (topic, start) = (endpoint.topic("topic", TopicOptions::new())?, Instant::now());
    endpoint.listen(address)?;
    while endpoint.subscribers(topic).count() < SUBSCRIBERS {
        ensure!(start.elapsed() < CONNECT_TIMEOUT, "gave up waiting for the subscribers");
        endpoint.poll(|endpoint, event| {
            if let Event::Request(request) = event {
                drop(endpoint.accept(request));
            }
        });
    }
    peer.on_cue("", || {
        let (mut next, mut left) = (1, 0);
        spell(&mut endpoint, topic, peer, &mut next)?;
        let mean = spell(&mut endpoint, topic, peer, &mut next)?;
        endpoint.close_topic(topic);
        while left < SUBSCRIBERS {
            endpoint.poll(|_, event| left += usize::from(matches!(event, Event::Left { .. })));
        }
        Ok(json!({ "messages_per_s": 1e9 / mean, "round_trip_ns": { "mean": mean } }))
    })
}

fn main() -> Result<()> {
    let Fanout { peer } = Fanout::parse();
    pin(peer.core)?;
    let address = format!("shm://{}/socket", peer.dir.display());
    if peer.server { subscribe(&peer, &address) } else { publish(&peer, &address) }
}
