//! Relays orders to the venue, and publishes their fills.

use std::collections::VecDeque;

use sidelane::{
    CallError, ConnId, ConnectOptions, Context, Error, Event, Handler, TopicId, TopicOptions,
};

pub struct Gateway {
    venue_address: String,
    /// The connection to the venue, and the topic of fills.
    started: Option<(ConnId, TopicId)>,
    /// Fills that the topic has had no room for.
    unpublished: VecDeque<Vec<u8>>,
}

impl Gateway {
    pub fn new(venue_address: &str) -> Self {
        Self { venue_address: venue_address.into(), started: None, unpublished: VecDeque::new() }
    }
}

/// Says whether it is done with. Otherwise `TopicReady` or `PoolReady` follows.
fn publish(cx: &mut Context<'_>, fills: TopicId, fill: &[u8]) -> bool {
    !matches!(cx.publish(fills, fill), Err(Error::Full | Error::PoolEmpty))
}

impl Handler for Gateway {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        let venue = cx.connect_with(&self.venue_address, &ConnectOptions::new().reconnect())?;
        let fills = cx.topic("fills", TopicOptions::new().history(1000).across_workers())?;
        self.started = Some((venue, fills));
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        let Some((venue, fills)) = &mut self.started else { return };
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            // No order is placed while its fill could not be reported.
            Event::Call { responder, .. } if !self.unpublished.is_empty() => {
                let _ = cx.fail(responder, CallError::NOT_RELAYED, "the fills are held up");
            }
            // While the venue is full or away, the order waits, and holds its trader back.
            Event::Call { responder, method, body, .. } => {
                cx.relay(responder, method, body, *venue, 0)
            }
            Event::Relayed { result: Ok(fill), .. } => {
                let is_done = self.unpublished.is_empty() && publish(cx, *fills, fill);
                self.unpublished.extend((!is_done).then(|| fill.to_vec()));
            }
            Event::TopicReady { .. } | Event::PoolReady => {
                while self.unpublished.front().is_some_and(|fill| publish(cx, *fills, fill)) {
                    self.unpublished.pop_front();
                }
            }
            // The old venue answers what it has, and new orders go to its successor.
            Event::Draining { conn, .. } if conn == *venue => {
                *venue = cx.leave(conn).unwrap_or(conn)
            }
            Event::Closed { successor: Some(next), .. } => *venue = next,
            _ => {}
        }
    }
}
