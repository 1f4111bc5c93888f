//! A server's side of connecting: from a client's first contact to the accept or refusal.

use std::time::Duration;

use super::controller::Controller;
use super::listen::Server;
use super::meeting::ServerSide;
use super::session::{Session, Stage, peer_on};
use super::{Notice, Party, TICK};
use crate::base::next_serial;
use crate::wire::hello::{HelloPacket, MAGIC, Purpose};
use crate::wire::refusal::Refusal;
use crate::{Address, CloseReason, Peer, Request, Transport};

impl Controller {
    /// Takes the next client of the bound target with this token.
    pub(super) fn take_client(&mut self, token: u64) {
        let (Some(bound), serial) = (self.bound.get_mut(&token), next_serial()) else { return };
        let channel = match bound.acceptor.accept(serial) {
            Ok(Some(channel)) => channel,
            Ok(None) => return,
            Err(_) if self.deadlines.iter().any(|(_, waiting)| *waiting == token) => return,
            Err(cause) => {
                tracing::debug!(%cause, "a client cannot be accepted yet");
                self.deadlines.insert((self.now() + TICK, token));
                return;
            }
        };
        let mut settings = bound.routes.iter().map(|route| &route.settings);
        let admitting = settings
            .find(|settings| channel.credentials().is_none_or(|peer| settings.admits(peer)))
            .cloned();
        let (stage, waiting) = (
            Stage::AwaitingHello { bound: token, waiting: Some(bound.waiting.ticket()) },
            bound.waiting.count(),
        );
        self.sessions.insert(serial, Session::new(stage, Some(channel), None));
        let Some(settings) = admitting else { return self.refuse(serial, &Refusal::stranger()) };
        self.set_deadline(serial, Some(settings.accept_timeout));
        self.advance(serial);
        // One whose hello has come is held to the limit of the listener that it has matched.
        let is_silent = matches!(
            self.sessions.get(&serial),
            Some(Session { stage: Stage::AwaitingHello { .. }, .. })
        );
        if is_silent && waiting > settings.pending_requests {
            self.refuse(serial, &Refusal::crowded(settings.pending_requests));
        }
    }

    pub(super) fn on_hello(&mut self, serial: u64, hello: Vec<u8>) {
        match self.route(serial, hello) {
            Ok(timeout) => self.set_deadline(serial, timeout),
            Err(refusal) => self.refuse(serial, &refusal),
        }
    }

    /// Gives the request to its listener's server, and says how long that has to answer.
    fn route(&mut self, serial: u64, hello: Vec<u8>) -> Result<Option<Duration>, Refusal> {
        let session = self.sessions.get_mut(&serial).ok_or(Refusal::NoSuchService)?;
        let (Stage::AwaitingHello { bound, waiting }, Some(channel)) =
            (&mut session.stage, &session.channel)
        else {
            return Err(Refusal::NoSuchService);
        };
        let bound = self
            .bound
            .get_mut(bound)
            .ok_or_else(|| Refusal::Unavailable("it stopped listening".to_owned()))?;
        let route = bound.routes.iter_mut().find(|route| route.pattern.matches(&hello));
        let (data, purpose) =
            match (route.as_ref().map(|route| &route.server), HelloPacket::decode(&hello)) {
                (Some(Server::Foreign(_)), _) => (hello.clone(), Purpose::Connect),
                (_, Ok(HelloPacket { purpose: Purpose::Move(_), .. })) => {
                    return Err(Refusal::no_proof());
                }
                (_, Ok(theirs)) => (theirs.data, theirs.purpose),
                // A malformed hello of ours is told so, whatever it would have matched.
                (_, Err(why)) if hello.starts_with(&MAGIC) => {
                    return Err(Refusal::Refused(why.to_owned()));
                }
                (_, Err(_)) => return Err(Refusal::NoSuchService),
            };
        let route = route.ok_or(Refusal::NoSuchService)?;
        if channel.credentials().is_some_and(|peer| !route.settings.admits(peer)) {
            return Err(Refusal::stranger());
        }
        let transport = match (self.commands.realm.has_meetings(&route.listener.address), purpose) {
            (true, Purpose::Meet(_)) => Transport::Auto,
            (true, _) if !route.settings.auto_transports.contains(&bound.transport) => {
                return Err(Refusal::Refused(format!(
                    "the server's auto.transports does not list {}; connect to it with auto://",
                    bound.transport
                )));
            }
            _ => bound.transport,
        };
        let limit = route.settings.pending_requests;
        if matches!(route.server, Server::Endpoints(_)) && bound.waiting.count() > limit {
            return Err(Refusal::crowded(limit));
        }
        let listener = route.listener.clone();
        let client = channel.peer_address().map_or_else(
            || listener.address.clone(),
            |socket| Address::of_socket(transport, socket),
        );
        let peer = Peer { data, ..peer_on(&**channel, client.clone(), transport) };
        let waiting = waiting.take();
        session.stage =
            Stage::Deciding { hello, client, transport, listener: route.settings.clone() };
        let mut request = Request::new(serial, peer, listener);
        Ok(match &mut route.server {
            Server::Endpoints(endpoints) => {
                let endpoint = endpoints.choose();
                (request.0.waiting, request.0.load) = (waiting, Some(endpoint.load.ticket()));
                request.0.as_client = Some(endpoint.runtime_clients().ticket());
                endpoint.notify(Notice::Request(request));
                Some(endpoint.local.settings.accept_timeout)
            }
            Server::Foreign(answer) => {
                answer(request);
                None
            }
        })
    }

    pub(super) fn refuse(&mut self, serial: u64, refusal: &Refusal) {
        if let Some(Session { channel: Some(mut channel), .. }) = self.remove(serial) {
            match refusal {
                Refusal::Unavailable(_) | Refusal::Refused(_) => {
                    tracing::warn!(?refusal, "turned a client away")
                }
                _ => tracing::info!(?refusal, "turned a client away"),
            }
            channel.refuse(refusal);
        }
    }

    pub(super) fn accept(&mut self, serial: u64, mut party: Box<dyn Party>) {
        let Some(Session {
            stage: Stage::Deciding { hello, client, transport, listener },
            channel: Some(mut channel),
            ..
        }) = self.remove(serial)
        else {
            return party.on_failure(CloseReason::PeerLost(
                "it left, or timeouts.accept passed, before the accept",
            ));
        };
        let deadline = self.now() + party.settings().connect_timeout;
        let (transport, meeting) = match (transport, HelloPacket::decode(&hello)) {
            (Transport::Auto, Ok(hello @ HelloPacket { purpose: Purpose::Meet(allowed), .. })) => (
                listener.meeting_transport(),
                Some(ServerSide::begin((hello, allowed), listener, deadline)),
            ),
            _ => (transport, None),
        };
        let is_meeting = meeting.is_some();
        if !is_meeting && let Err(reason) = party.accept(&mut *channel, &hello) {
            channel.refuse(&Refusal::Unavailable(reason.to_string()));
            drop(channel);
            return party.on_failure(reason);
        }
        let mut session =
            Session::new(Stage::Accepting { client, transport }, Some(channel), Some(party));
        session.meeting = meeting;
        self.sessions.insert(serial, session);
        self.set_deadline_at(serial, Some(deadline));
        if is_meeting {
            self.advance(serial);
        }
    }
}
