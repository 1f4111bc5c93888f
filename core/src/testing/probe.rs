use std::ops::Range;

use super::Note;
use crate::{CallError, CloseReason, ConnId, Context, Event, Handler, Responder};

/// A peer for the handler under test. It accepts everyone, and notes what it gets, oldest first.
/// Act for it with [`Simulation::with`](super::Simulation::with).
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Probe {
    /// Every event, of whatever kind. The other lists have the most common ones again, to compare.
    pub events: Vec<Note>,
    /// The connections that have opened.
    pub connections: Vec<ConnId>,
    /// The bodies of messages.
    pub messages: Vec<Vec<u8>>,
    /// Calls, each with its method and request. It answers none by itself.
    pub calls: Vec<(Responder, u32, Vec<u8>)>,
    /// The ends of its own calls, each with its token.
    pub responses: Vec<(u64, Result<Vec<u8>, CallError>)>,
    /// Its subscriptions' messages, each with its sequence number.
    pub published: Vec<(u64, Vec<u8>)>,
    /// What its subscriptions have missed.
    pub missed: Vec<Range<u64>>,
    /// The connections that have closed.
    pub closes: Vec<(ConnId, CloseReason)>,
}

impl Handler for Probe {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        self.events.push(Note::of(&event));
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Connected { conn, .. } => self.connections.push(conn),
            Event::Message(message) => self.messages.push(message.to_vec()),
            Event::Call { responder, method, body } => {
                self.calls.push((responder, method, body.to_vec()))
            }
            Event::Response { token, result, .. } => {
                self.responses.push((token, result.map(|response| response.to_vec())));
            }
            Event::Published { sequence, message, .. } => {
                self.published.push((sequence, message.to_vec()))
            }
            Event::Missed { sequences, .. } => self.missed.push(sequences),
            Event::Closed { conn, reason, .. } => self.closes.push((conn, reason)),
            _ => {}
        }
    }
}
