//! The server's side of checkups.

use sidelane::{
    ConnId, Endpoint, Error, Event, Hello, PerConnection, Request, Responder, Result, Rights,
    Window,
};

use super::protocol::{self, Side, WINDOW, digest, payload};

#[derive(Default)]
pub(crate) struct Checkups(PerConnection<Session>);

struct Session {
    conn: ConnId,
    window: Window,
    /// A message that found no room. The connection is paused meanwhile.
    unsent: Option<Vec<u8>>,
    /// The call that waits for a revocation.
    revoker: Option<Responder>,
}

impl Checkups {
    pub(crate) fn window() -> Result<Window> {
        Window::new(WINDOW, Rights::ALL)
    }

    pub(crate) fn admit(
        &mut self,
        endpoint: &mut Endpoint,
        request: Request,
        hello: Hello,
        window: Window,
    ) {
        if let Ok(conn) = endpoint.accept_with(request, &hello.window(&window)) {
            self.0.insert(conn, Session { conn, window, unsent: None, revoker: None });
        }
    }

    /// Ignores the events of other connections.
    pub(crate) fn event(&mut self, endpoint: &mut Endpoint, event: &Event<'_>) {
        match event {
            Event::Notified { conn, notice, .. } => {
                if let Some(session) = self.0.get_mut(*conn) {
                    let digest = session.digest((*notice).into());
                    session.send(endpoint, digest.unwrap_or_default());
                }
            }
            Event::Writable { .. } | Event::PoolReady => {
                for (conn, session) in self.0.iter_mut() {
                    if let Some(unsent) = session.unsent.take() {
                        endpoint.resume(conn);
                        session.send(endpoint, unsent);
                    }
                }
            }
            Event::Revoked { window, result, .. } => {
                let owner = self.0.iter_mut().find(|(_, session)| session.window == *window);
                if let Some(revoker) = owner.and_then(|(_, session)| session.revoker.take()) {
                    answer(endpoint, revoker, result.clone().map(|()| Vec::new()));
                }
            }
            Event::Closed { conn, .. } => drop(self.0.remove(*conn)),
            _ => {}
        }
    }

    #[cold]
    pub(crate) fn on_message(&mut self, endpoint: &mut Endpoint, conn: ConnId, body: &[u8]) {
        self.0.get_mut(conn).into_iter().for_each(|session| session.send(endpoint, body.to_vec()));
    }

    #[cold]
    pub(crate) fn on_call(
        &mut self,
        endpoint: &mut Endpoint,
        responder: Responder,
        method: u32,
        body: &[u8],
    ) {
        let Some(session) = self.0.get_mut(responder.conn()) else { return };
        let (conn, window) = (session.conn, &session.window);
        let outcome = match (method, body.try_into().map(u64::from_le_bytes)) {
            (protocol::ECHO, _) => Ok(body.to_vec()),
            (protocol::DESCRIBE, _) => Side::of(endpoint, conn)
                .and_then(|side| serde_json::to_vec(&side).ok())
                .ok_or(Error::Closed),
            (protocol::FILL, Ok(number)) => {
                window.write(0, &payload(WINDOW, number)).map(|()| Vec::new())
            }
            (protocol::DIGEST, Ok(len)) => session.digest(len),
            (protocol::REVOKE, _) => match endpoint.revoke(window) {
                Ok(()) => return session.revoker = Some(responder),
                Err(error) => Err(error),
            },
            (protocol::GRANT, _) => endpoint.send_window(conn, window, &[]).map(|()| Vec::new()),
            _ => Err(Error::Invalid("this server does not know that request".to_owned())),
        };
        answer(endpoint, responder, outcome);
    }
}

fn answer(endpoint: &mut Endpoint, responder: Responder, outcome: Result<Vec<u8>>) {
    if let Err(error) = outcome.and_then(|body| endpoint.respond(responder, &body)) {
        let _ = endpoint.fail(responder, 1, &error.to_string());
    }
}

impl Session {
    fn digest(&self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; WINDOW.min(len as usize)];
        self.window.read(0, &mut bytes)?;
        Ok(digest(&bytes).to_vec())
    }

    fn send(&mut self, endpoint: &mut Endpoint, body: Vec<u8>) {
        match endpoint.send(self.conn, &body) {
            Ok(()) | Err(Error::Closed) => {}
            Err(Error::Full | Error::PoolEmpty) => {
                self.unsent = Some(body);
                endpoint.pause(self.conn);
            }
            Err(_) => endpoint.abort(self.conn),
        }
    }
}
