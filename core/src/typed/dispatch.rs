//! Serving typed calls from an endpoint's events.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::codec::decode_on_server;
use super::method::collide;
use super::{Codec, Failure, Method};
use crate::{Endpoint, Responder};

/// Takes an [`Event::Call`](crate::Event::Call) to the code for its method, as a `match` would.
///
/// ```
/// # use sidelane::typed::{Dispatch, Method};
/// # use sidelane::{Endpoint, Event};
/// const DOUBLE: Method<u32, u64> = Method::new("sums.double");
///
/// fn on_event(endpoint: &mut Endpoint, event: Event<'_>) {
///     if let Event::Call { responder, method, body, .. } = event {
///         Dispatch::new(responder, method, &body)
///             .on(DOUBLE, |n| Ok(endpoint.respond_typed(responder, DOUBLE, &(2 * u64::from(n)))?))
///             .finish(endpoint);
///     }
/// }
/// ```
#[derive(Debug)]
#[must_use = "only `finish` tells the caller of a failure"]
pub struct Dispatch<'a> {
    responder: Responder,
    number: u32,
    request: &'a [u8],
    /// The name of the method that has taken the call.
    taken_by: Option<&'static str>,
    /// Boxed, so that a call that succeeds moves one word.
    failure: Option<Box<Failure>>,
}

impl<'a> Dispatch<'a> {
    /// Begins with the event's fields.
    #[inline(always)]
    pub fn new(responder: Responder, method: u32, body: &'a [u8]) -> Self {
        Self { responder, number: method, request: body, taken_by: None, failure: None }
    }

    /// If the call is for `method`, decodes the request and runs `handler`. That
    /// [responds](Endpoint::respond_typed), now or later, or returns the failure.
    ///
    /// # Panics
    ///
    /// If the call was for an earlier method too.
    #[inline(always)]
    #[track_caller]
    pub fn on<Request, Response, C: Codec<Request>>(
        mut self,
        method: impl Into<Method<Request, Response, C>>,
        handler: impl FnOnce(Request) -> Result<(), Failure>,
    ) -> Self {
        let Method { name, number, .. } = method.into();
        if number != self.number {
            return self;
        }
        if let Some(earlier) = self.taken_by.replace(name) {
            collide(earlier, name, number);
        }
        let run = || handler(decode_on_server::<C, _>(name, self.request)?);
        self.failure = match catch_unwind(AssertUnwindSafe(|| run().map_err(Box::new))) {
            Ok(outcome) => outcome.err(),
            Err(_) => Some(Box::new(Failure::panicked(name))),
        };
        self
    }

    /// Fails the call if no method took it, its request did not decode, or its handler failed or
    /// panicked.
    #[inline(always)]
    pub fn finish(self, endpoint: &mut Endpoint) {
        match (self.taken_by, self.failure) {
            (Some(_), None) => {}
            (Some(_), Some(failure)) => fail(endpoint, self.responder, *failure),
            (None, _) => fail(endpoint, self.responder, Failure::unknown_method(self.number)),
        }
    }
}

#[cold]
fn fail(endpoint: &mut Endpoint, responder: Responder, failure: Failure) {
    // If the connection has closed, the caller hears of that.
    let _ = endpoint.fail(responder, failure.code, &failure.message);
}
