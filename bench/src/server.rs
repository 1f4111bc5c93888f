//! The passive side of every workload.

use std::collections::VecDeque;

use sidelane::{
    ConnId, Context, Endpoint, Error, Event, Handler, Hello, Message, PerConnection, RemoteWindow,
    Request, Responder, Rights, Window, WorkerReport,
};

use crate::checkup::Checkups;
use crate::payload::{Pattern, Target};
use crate::protocol::{
    Purpose, Terms, encode_worker, encoder, read_tally, send_payload, write_payload,
};
use crate::{Mode, Op};

/// A handler that serves any number of benchmark runs and checkups, at once or in turn.
pub struct Server {
    sessions: PerConnection<Session>,
    /// The clients whose writes come unannounced, and so have to be looked for.
    watched: Vec<ConnId>,
    checkups: Checkups,
    hello: Vec<u8>,
    sleeps: bool,
}

struct Session {
    conn: ConnId,
    terms: Terms,
    pattern: Pattern,
    target: Option<Target>,
    client_window: Option<RemoteWindow>,
    received: u64,
    answered: u64,
    /// Calls that found the pool empty.
    unanswered: VecDeque<Responder>,
    owes_tally: bool,
    errors: u64,
}

impl Server {
    /// The handler for this worker.
    pub fn new(worker: &WorkerReport) -> Self {
        let (hello, sleeps) = (encode_worker(worker), worker.idle != sidelane::Idle::Spin);
        let (sessions, watched, checkups) = Default::default();
        Self { sessions, watched, checkups, hello, sleeps }
    }

    #[cold]
    fn admit(&mut self, endpoint: &mut Endpoint, request: Request) {
        let terms = match Purpose::decode(&request.peer().data) {
            Ok(Purpose::Traffic(terms)) => terms,
            Ok(Purpose::Silence) => {
                return drop(endpoint.accept_with(request, &Hello::new().data(&self.hello)));
            }
            Ok(Purpose::Checkup) => {
                return match Checkups::window() {
                    Ok(window) => self.checkups.admit(
                        endpoint,
                        request,
                        Hello::new().data(&self.hello),
                        window,
                    ),
                    Err(error) => reject(request, &error.to_string()),
                };
            }
            Err(why) => return reject(request, why),
        };
        let (window, target) = match prepare(endpoint, &terms) {
            Ok(prepared) => prepared,
            Err(error) => return reject(request, &error.to_string()),
        };
        let hello = window.iter().fold(Hello::new().data(&self.hello), Hello::window);
        let Ok(conn) = endpoint.accept_with(request, &hello) else { return };
        let session = Session {
            conn,
            terms,
            pattern: terms.pattern(),
            target,
            client_window: None,
            received: 0,
            answered: 0,
            unanswered: VecDeque::new(),
            owes_tally: false,
            errors: 0,
        };
        self.sessions.insert(conn, session);
    }

    #[inline(always)]
    fn on_message(&mut self, endpoint: &mut Endpoint, message: &Message<'_>) {
        let Some(session) = self.sessions.get_mut(message.conn()) else {
            return self.checkups.on_message(endpoint, message.conn(), message);
        };
        if !message.header().is_empty() {
            return session.tally(endpoint, read_tally(message.header()));
        }
        session.received += 1;
        if !session.pattern.holds(message, session.received) {
            session.note_error();
        }
        if session.terms.mode == Mode::Latency {
            match send_payload(endpoint, message.conn(), &session.pattern, session.answered + 1) {
                Ok(()) => session.answered += 1,
                Err(_) => self.answer(endpoint, message.conn()),
            }
        }
    }

    #[inline(always)]
    fn on_call(
        &mut self,
        endpoint: &mut Endpoint,
        responder: Responder,
        method: u32,
        body: &Message<'_>,
    ) {
        let Some(session) = self.sessions.get_mut(responder.conn()) else {
            return self.checkups.on_call(endpoint, responder, method, body);
        };
        session.received += 1;
        if !session.pattern.holds(body, session.received) {
            session.note_error();
        }
        let (pattern, sequence) = (&session.pattern, session.received);
        if session.unanswered.is_empty()
            && endpoint.respond_with(responder, pattern.size, encoder(pattern, sequence)).is_ok()
        {
            session.answered += 1;
        } else {
            session.unanswered.push_back(responder);
            session.answer(endpoint);
        }
    }

    #[cold]
    #[inline(never)]
    fn answer(&mut self, endpoint: &mut Endpoint, conn: ConnId) {
        self.sessions.get_mut(conn).into_iter().for_each(|session| session.answer(endpoint));
    }

    #[inline(never)]
    fn other_event(&mut self, endpoint: &mut Endpoint, event: Event<'_>) {
        self.checkups.event(endpoint, &event);
        match event {
            Event::Request(request) => self.admit(endpoint, request),
            Event::Connected { conn, window, .. } => {
                if let Some(Session { terms, client_window, .. }) = self.sessions.get_mut(conn) {
                    *client_window = window;
                    if (terms.op, terms.mode) == (Op::Write, Mode::Latency)
                        && !terms.notifies(self.sleeps)
                    {
                        self.watched.push(conn);
                    }
                }
            }
            Event::Notified { conn, notice, .. } => {
                if let Some(session) = self.sessions.get_mut(conn) {
                    session.received += 1;
                    let is_right =
                        session.has_write(session.received) && notice == session.received as u32;
                    session.errors += u64::from(!is_right);
                    session.answer(endpoint);
                }
            }
            Event::Writable { conn, .. } => self.answer(endpoint, conn),
            Event::PoolReady => {
                self.sessions.iter_mut().for_each(|(_, session)| session.answer(endpoint))
            }
            Event::Closed { conn, .. } => {
                self.sessions.remove(conn);
                self.watched.retain(|watched| *watched != conn);
            }
            _ => {}
        }
    }
}

fn reject(request: Request, why: &str) {
    let _ = request.reject(1, &why.as_bytes()[..why.len().min(Request::MAX_ANSWER)]);
}

/// The window to offer, and the means of checking what is written to it.
fn prepare(
    endpoint: &mut Endpoint,
    terms: &Terms,
) -> sidelane::Result<(Option<Window>, Option<Target>)> {
    let is_echoed = terms.mode == Mode::Latency && matches!(terms.op, Op::Send | Op::Write);
    if (is_echoed || terms.op == Op::Call)
        && let Err(error @ Error::TooLarge { .. }) = endpoint.alloc(terms.size)
    {
        return Err(error);
    }
    Ok(match terms.op {
        Op::Send | Op::Call => (None, None),
        Op::Atomic => (Some(Window::new(8, Rights::ATOMIC)?), None),
        Op::Write => {
            let target = Target::new(terms.pattern(), terms.slots)?;
            (Some(target.window.clone()), Some(target))
        }
        Op::Read => {
            let window = Window::new((terms.size * terms.slots).max(1), Rights::READ)?;
            let mut payload = vec![0; terms.size];
            for slot in 0..terms.slots {
                terms.pattern().fill(&mut payload, slot as u64 + 1);
                window.write(slot * terms.size, &payload)?;
            }
            (Some(window), None)
        }
    })
}

impl Handler for Server {
    #[inline(always)]
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Message(message) => self.on_message(cx, &message),
            Event::Call { responder, method, body, .. } => {
                self.on_call(cx, responder, method, &body)
            }
            Event::Done { .. } => {}
            other => self.other_event(cx, other),
        }
    }

    #[inline]
    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let mut work = 0;
        for conn in &self.watched {
            if let Some(session) = self.sessions.get_mut(*conn)
                && session.has_write(session.received + 1)
            {
                session.received += 1;
                session.answer(cx);
                work += 1;
            }
        }
        work
    }
}

impl Session {
    fn has_write(&mut self, sequence: u64) -> bool {
        let slot = self.terms.slot(sequence);
        self.target.as_mut().is_some_and(|target| target.holds(slot, sequence))
    }

    #[cold]
    fn note_error(&mut self) {
        self.errors += 1;
    }

    #[cold]
    fn tally(&mut self, endpoint: &mut Endpoint, last: u64) {
        self.errors += match (self.terms.op, self.terms.mode, self.terms.verify) {
            (Op::Read | Op::Atomic, ..) => 0,
            (Op::Write, Mode::Stream, false) => u64::from(!self.has_write(last)),
            _ => last.abs_diff(self.received),
        };
        self.owes_tally = true;
        self.answer(endpoint);
    }

    /// Sends what is owed, or as much of it as there is room for.
    fn answer(&mut self, endpoint: &mut Endpoint) {
        match self.try_answer(endpoint) {
            Ok(()) | Err(Error::Full | Error::PoolEmpty | Error::Closed) => {}
            Err(_) => endpoint.abort(self.conn),
        }
    }

    fn try_answer(&mut self, endpoint: &mut Endpoint) -> sidelane::Result<()> {
        while self.answered < self.received {
            let sequence = self.answered + 1;
            match (self.terms.op, self.terms.mode, &self.client_window) {
                (Op::Send, Mode::Latency, _) => {
                    send_payload(endpoint, self.conn, &self.pattern, sequence)?
                }
                (Op::Write, Mode::Latency, Some(window)) => {
                    let place = (window, self.terms.slot(sequence));
                    let notifies = self.terms.notifies(self.terms.client_sleeps);
                    write_payload(endpoint, place, self.pattern, sequence, notifies)?
                }
                (Op::Call, ..) if !self.unanswered.is_empty() => {
                    let encode = encoder(&self.pattern, sequence);
                    endpoint.respond_with(self.unanswered[0], self.pattern.size, encode)?;
                    self.unanswered.pop_front();
                }
                // The slot has been checked, and may be written again.
                (Op::Write, Mode::Stream, _) => endpoint.send(self.conn, &[])?,
                _ => self.answered = self.received - 1,
            }
            self.answered += 1;
        }
        if self.owes_tally {
            endpoint.send_with_header(self.conn, &self.errors.to_le_bytes(), &[])?;
            self.owes_tally = false;
        }
        Ok(())
    }
}
