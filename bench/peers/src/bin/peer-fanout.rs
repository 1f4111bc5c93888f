//! Sidelane's publisher, whose polls count as its time, or its subscribers, with `Lag::Hold`.

use std::mem::replace;

use anyhow::Result;
use clap::Parser;
use sidelane::{Config, ConnectOptions, Endpoint, Event, Lag, TopicOptions};
use sidelane_peers::fanout::LAST;
use sidelane_peers::link::Receiver;
use sidelane_peers::peer::{CONNECT_TIMEOUT, Options, pin, wait_for};

#[derive(Parser)]
struct Fanout {
    #[command(flatten)]
    peer: Options,
    /// The publisher polls before one message in so many, and after a refusal
    #[arg(long, default_value = "64")]
    poll_every: u64,
}

struct Subscriber(Endpoint);

impl Receiver for Subscriber {
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        self.0.poll(|_, event| {
            if let Event::Published { message, .. } = event {
                each(&message);
            }
        })
    }
}

fn subscribe(address: &str) -> Result<Subscriber> {
    let mut endpoint = Endpoint::new(&"pool.size = '2MiB'".parse::<Config>()?)?;
    let options = ConnectOptions::new().wait_for_listener(CONNECT_TIMEOUT);
    let conn = endpoint.connect_with(address, &options)?;
    endpoint.subscribe(conn, "topic", Lag::Hold)?;
    wait_for("the publisher", || {
        let mut has_joined = false;
        endpoint.poll(|_, event| has_joined |= matches!(event, Event::Subscribed { .. }));
        Ok(has_joined.then_some(()))
    })?;
    Ok(Subscriber(endpoint))
}

fn publish(Fanout { peer, poll_every }: &Fanout, address: &str, subscribers: usize) -> Result<()> {
    let (mut endpoint, pattern) = (Endpoint::new(&Config::default())?, peer.pattern());
    let topic = endpoint.topic("topic", TopicOptions::new())?;
    endpoint.listen(address)?;
    wait_for("the subscribers", || {
        endpoint.poll(|endpoint, event| {
            if let Event::Request(request) = event {
                drop(endpoint.accept(request));
            }
        });
        Ok((endpoint.subscribers(topic).count() == subscribers).then_some(()))
    })?;
    let (mut last_tried, mut unpolled) = (0, 0);
    let publish = |message: &[u8], number| {
        unpolled += 1;
        if replace(&mut last_tried, number) == number || unpolled >= *poll_every {
            unpolled = 0;
            endpoint.poll(|_, _| {});
        }
        let is_taken = if peer.verify {
            endpoint.publish(topic, message).is_ok()
        } else {
            endpoint.alloc(message.len()).is_ok_and(|mut buf| {
                pattern.fill(&mut buf, number);
                endpoint.publish_buf(topic, buf).is_ok()
            })
        };
        // Only polls send the backlog, and none follows the last message.
        while number == LAST && endpoint.subscribers(topic).any(|subscriber| subscriber.waiting > 0)
        {
            endpoint.poll(|_, _| {});
        }
        is_taken
    };
    peer.run_publisher(publish, "")
}

fn main() -> Result<()> {
    let fanout = Fanout::parse();
    let peer = &fanout.peer;
    pin(peer.core)?;
    let (address, count) =
        (format!("shm://{}/socket", peer.dir.display()), peer.subscribers.unwrap_or(1));
    if peer.server {
        peer.run_subscribers((0..count).map(|_| subscribe(&address)).collect::<Result<_>>()?, "")
    } else {
        publish(&fanout, &address, count)
    }
}
