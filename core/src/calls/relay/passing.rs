//! Passing a relay's items on in both directions, and its outcome back.

use super::failure::fail_caller;
use super::{NO_ROOM_FOR_CALLER, Relay, RelayLine, Stage};
use crate::calls::{Calls, tag};
use crate::connection::{Body, Connections, Unread, WhenFull};
use crate::wire::tag::kind;
use crate::{CallError, CallId, Cause, Error, Message, Refused, Responder, StreamEnd};

impl Calls {
    /// The relay that this end of a call, streamed or plain, belongs to.
    pub(in crate::calls) fn relay_at(&self, end: StreamEnd) -> Option<usize> {
        match end {
            StreamEnd::Caller(call) if call.is_relayed() => {
                self.token_of(call).map(|key| key as usize)
            }
            StreamEnd::Caller(_) => None,
            StreamEnd::Server(call) => {
                self.relays.connections.get(call.conn())?.by_responder.get(&call).copied()
            }
        }
    }

    pub(in crate::calls) fn relay_item(
        &mut self,
        connections: &mut Connections,
        key: usize,
        from: StreamEnd,
        mut item: Message<'_>,
    ) {
        let relay = &mut self.relays.all[key];
        let (waiting, to) = match (from, &relay.stage) {
            (StreamEnd::Caller(_), _) => (&mut relay.to_caller, Some(relay.responder.into())),
            (_, Stage::Open(call)) => (&mut relay.to_upstream, Some((*call).into())),
            (_, Stage::Waiting(_)) => (&mut relay.to_upstream, None),
            _ => return,
        };
        if let Some(to) = to.filter(|_| waiting.is_empty()) {
            let len = item.len();
            match self.streams.send(connections, to, item) {
                Ok(()) => return self.streams.note_read(connections, from, len),
                Err(refused) => item = refused.buf,
            }
        }
        let item = connections.keep(item);
        waiting.push_item(connections, item);
        connections.endpoint.start_ticks();
        self.advance_relay(connections, key);
    }

    /// The upstream has answered. Gives the responder and the token for the application's event.
    pub(crate) fn report_relay(&mut self, key: usize) -> (Responder, u64) {
        let relay = &mut self.relays.all[key];
        (relay.stage, relay.to_upstream) = (Stage::Reported, Unread::default());
        (relay.responder, relay.token)
    }

    /// Passes on what was [reported](Self::report_relay), unless the application has ended the relay.
    pub(crate) fn pass_back(
        &mut self,
        connections: &mut Connections,
        key: usize,
        outcome: Result<Message<'_>, CallError>,
    ) {
        let Some(relay) = self.relays.all.get_mut(key) else { return };
        let mut response = match outcome {
            Ok(response) => response,
            Err(error) => {
                relay.stage = Stage::Failing(error);
                return self.advance_relay(connections, key);
            }
        };
        if relay.to_caller.is_empty() {
            match respond(connections, relay.responder, response) {
                Ok(()) => return self.complete_relay(key),
                Err(refused) => response = refused.buf,
            }
        }
        let response = connections.keep(response);
        relay.stage = Stage::Responding;
        relay.to_caller.push_item(connections, response);
        connections.endpoint.start_ticks();
        if connections.is_stuck(relay.responder.conn().index())
            && relay.to_caller.cannot_make_way(connections)
        {
            return self.fail_relay(connections, key, Cause::Refused(NO_ROOM_FOR_CALLER.into()));
        }
        self.advance_relay(connections, key);
    }

    /// Sends all that can go now, but for the request.
    pub(in crate::calls) fn advance_relay(&mut self, connections: &mut Connections, key: usize) {
        if !self.relays.all.contains(key) {
            return;
        }
        let to_upstream = self.feed_upstream(connections, key);
        for outcome in [to_upstream, self.feed_caller(connections, key)] {
            match outcome {
                // A connection that is closing ends the relay when it has closed.
                Ok(()) | Err(Error::Full | Error::Closed) => {}
                Err(error) => {
                    return self.fail_relay(connections, key, Cause::Refused(error.into()));
                }
            }
        }
    }

    fn feed_upstream(&mut self, connections: &mut Connections, key: usize) -> Result<(), Error> {
        let Relay { responder, stage: Stage::Open(call), to_upstream, .. } =
            &mut self.relays.all[key]
        else {
            return Ok(());
        };
        while !to_upstream.is_empty() {
            self.streams.pass_oldest(
                connections,
                to_upstream,
                (*responder).into(),
                (*call).into(),
            )?;
        }
        if self.streams.get((*responder).into()).is_some_and(|stream| stream.is_finished) {
            self.streams.finish(connections, *call);
        }
        Ok(())
    }

    fn feed_caller(&mut self, connections: &mut Connections, key: usize) -> Result<(), Error> {
        let Relay { responder, stage, to_caller, still_since, .. } = &mut self.relays.all[key];
        let responder = *responder;
        // Once the upstream has answered, there is no end to give credit to.
        let from = if let Stage::Open(call) = stage { *call } else { CallId::NONE };
        while to_caller.len() > usize::from(matches!(stage, Stage::Responding)) {
            self.streams.pass_oldest(connections, to_caller, from.into(), responder.into())?;
            *still_since = None;
        }
        match (&*stage, to_caller.oldest()) {
            (Stage::Responding, Some(response)) => {
                if let Err(Refused { error, .. }) = respond(connections, responder, response) {
                    self.relays.join_line(key, responder.conn(), RelayLine::Responses);
                    return Err(error);
                }
            }
            (Stage::Failing(error), _) => fail_caller(connections, responder, error),
            _ => return Ok(()),
        }
        self.complete_relay(key);
        Ok(())
    }

    fn complete_relay(&mut self, key: usize) {
        let Relay { responder, .. } = self.relays.remove(key);
        self.streams.close(responder.into());
    }
}

fn respond<B: Body>(
    connections: &mut Connections,
    to: Responder,
    response: B,
) -> Result<(), Refused<B>> {
    connections.on_behalf_of_calls(to.conn().index(), |connections| {
        connections.send(
            to.conn(),
            tag(to.0, kind::RESPONSE, 0).pack(),
            response,
            WhenFull::QueueOrRefuse,
        )
    })
}
