//! Fills every order that somebody still waits for.

use sidelane::{CallError, Context, Event, Handler};

pub struct Venue;

impl Handler for Venue {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, .. } if cx.is_expired(responder) => {}
            // A fill repeats its order.
            Event::Call { responder, body, .. } => {
                if let Err(refused) = cx.respond_buf(responder, body) {
                    let _ = cx.fail(responder, CallError::OVERLOADED, &refused.error.to_string());
                }
            }
            _ => {}
        }
    }
}
