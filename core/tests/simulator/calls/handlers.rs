//! The three roles as handlers. Each tries again only on the event that a refusal promises.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::rc::Rc;

use fastrand::Rng;
use sidelane::{
    CallError, CallId, Cause, ConnId, ConnectOptions, Context, Error, Event, Handler, Responder,
    StreamEnd,
};

use super::record::{Answer, FAILED, Plan, Record};
use super::{RELAY, SERVER};

/// Keeps `conns` on the servers that are there now.
fn follow_servers(conns: &mut [ConnId], cx: &mut Context<'_>, event: &Event<'_>) {
    for current in conns {
        match *event {
            Event::Draining { conn, .. } if conn == *current => {
                *current = cx.leave(conn).unwrap_or(conn)
            }
            Event::Closed { conn, successor: Some(next), .. } if conn == *current => {
                *current = next
            }
            _ => {}
        }
    }
}

struct Made {
    plan: Plan,
    call: CallId,
    sent: u32,
    received: u32,
}

pub struct Caller {
    record: Rc<Record>,
    conns: Vec<ConnId>,
    /// By method, which is their token too.
    open: BTreeMap<u64, Made>,
}

impl Caller {
    pub fn new(record: &Rc<Record>) -> Self {
        Self { record: record.clone(), conns: Vec::new(), open: BTreeMap::new() }
    }

    pub fn begin(&mut self, cx: &mut Context<'_>, random: &mut Rng) {
        let (plan, conn) = (self.record.new_plan(random, cx.now()), self.conns[random.usize(..2)]);
        let (request, token) = (self.record.request(plan), plan.method.into());
        let begun = match plan.is_streamed {
            true => cx.stream(conn, plan.method, request, plan.timeout, token),
            false => cx.call(conn, plan.method, request, plan.timeout, token),
        };
        match begun {
            Ok(call) => {
                self.open.insert(token, Made { plan, call, sent: 0, received: 0 });
                self.send_items(cx, call);
            }
            Err(error) => {
                self.record.on_end(plan, 0, Err(CallError::NeverSent(Cause::Refused(error.into()))))
            }
        }
    }

    pub fn disturb(&mut self, cx: &mut Context<'_>, random: &mut Rng) {
        match (random.choice(self.open.values()), random.u8(..3)) {
            (Some(made), 0) => _ = cx.cancel(made.call),
            (Some(made), 1) => cx.pause_stream(made.call),
            _ => self.resume_all(cx),
        }
    }

    pub fn resume_all(&mut self, cx: &mut Context<'_>) {
        self.open.values().for_each(|made| cx.resume_stream(made.call));
    }

    fn send_items(&mut self, cx: &mut Context<'_>, call: CallId) {
        let Some(made) = self.open.values_mut().find(|made| made.call == call) else { return };
        while made.sent < made.plan.client_items {
            match cx.send_item(call, self.record.client_item(made.plan, made.sent)) {
                Ok(()) => made.sent += 1,
                Err(Error::Full) => return self.record.ledger.note("item refused", made.sent),
                Err(Error::Closed | Error::StreamEnded) => return,
                Err(error) => panic!("{error}"),
            }
        }
        cx.finish(call);
    }
}

impl Handler for Caller {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        for address in [RELAY, SERVER] {
            self.conns.push(cx.connect_with(address, &ConnectOptions::new().reconnect())?);
        }
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        follow_servers(&mut self.conns, cx, &event);
        match event {
            Event::StreamReady { end: StreamEnd::Caller(call), .. } => self.send_items(cx, call),
            Event::ResponseItem { token, item, .. } => {
                let made = self.open.get_mut(&token).expect("no item follows a call's end");
                self.record.on_server_item(made.plan, &mut made.received, &item);
            }
            Event::Response { token, result, .. } => {
                let made = self.open.remove(&token).expect("a call ends once");
                let outcome = result.as_deref().map_err(CallError::clone);
                self.record.on_end(made.plan, made.received, outcome);
            }
            _ => {}
        }
    }
}

pub struct Relay {
    pub record: Rc<Record>,
    pub upstream: Vec<ConnId>,
    pub open: HashSet<Responder>,
}

impl Handler for Relay {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        self.upstream.push(cx.connect_with(SERVER, &ConnectOptions::new().reconnect())?);
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        follow_servers(&mut self.upstream, cx, &event);
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, body, .. } => {
                self.open.insert(responder);
                cx.relay(responder, method, body, self.upstream[0], method.into());
            }
            Event::Relayed { responder, token, .. } => {
                assert!(self.open.remove(&responder), "a relay ends once");
                self.record.ledger.note("relayed by a handler", token);
            }
            Event::CallItem { .. } | Event::ResponseItem { .. } | Event::Response { .. } => {
                panic!("a relayed call has no other event")
            }
            _ => {}
        }
    }
}

pub struct Served {
    plan: Plan,
    received: u32,
    sent: u32,
    /// Copies of the items that could not be forwarded at once.
    unsent: VecDeque<Vec<u8>>,
    is_finished: bool,
}

pub struct Server {
    pub record: Rc<Record>,
    /// The streamed calls.
    pub open: HashMap<Responder, Served>,
}

impl Server {
    fn advance(&mut self, cx: &mut Context<'_>, responder: Responder) {
        let Some(served) = self.open.get_mut(&responder) else { return };
        let plan = served.plan;
        while served.sent < if plan.echoes { served.received } else { plan.server_items } {
            let own = self.record.server_item(plan, served.sent);
            match cx.send_item(responder, served.unsent.front().map_or(own, Vec::as_slice)) {
                Ok(()) => (served.sent, _) = (served.sent + 1, served.unsent.pop_front()),
                Err(Error::Full) if plan.echoes => return cx.pause_stream(responder),
                Err(Error::Full | Error::Closed | Error::StreamEnded) => return,
                Err(error) => panic!("{error}"),
            }
        }
        cx.resume_stream(responder);
        if served.is_finished && plan.answer != Answer::None {
            answer(cx, responder, plan, |cx| cx.respond(responder, self.record.request(plan)));
            if cx.connections().any(|conn| conn == responder.conn()) {
                self.open.remove(&responder);
            }
        }
    }
}

fn answer(
    cx: &mut Context<'_>,
    to: Responder,
    plan: Plan,
    respond: impl FnOnce(&mut Context<'_>) -> sidelane::Result<()>,
) {
    let _ = match plan.answer {
        Answer::Response => respond(cx).or_else(|_| cx.fail(to, CallError::OVERLOADED, "")),
        Answer::Failure => cx.fail(to, FAILED, ""),
        Answer::None => Ok(()),
    };
}

impl Handler for Server {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, method, .. } if cx.is_expired(responder) => {
                self.record.ledger.note("expired call skipped", method)
            }
            Event::Call { responder, method, body, .. } => {
                let plan = self.record.on_request(method, &body, cx.deadline(responder));
                if !plan.is_streamed {
                    return answer(cx, responder, plan, |cx| Ok(cx.respond_buf(responder, body)?));
                }
                let (received, sent, unsent, is_finished) = Default::default();
                self.open.insert(responder, Served { plan, received, sent, unsent, is_finished });
                self.advance(cx, responder);
            }
            Event::CallItem { responder, item, .. } => {
                let Some(served) = self.open.get_mut(&responder) else { return };
                self.record.on_client_item(served.plan, &mut served.received, &item);
                if served.plan.echoes && !served.unsent.is_empty() {
                    served.unsent.push_back(item.to_vec());
                } else if served.plan.echoes {
                    match cx.send_item_buf(responder, item) {
                        Ok(()) => served.sent += 1,
                        Err(refused) => served.unsent.push_back(refused.buf.to_vec()),
                    }
                    self.advance(cx, responder);
                }
            }
            Event::CallFinished { responder, .. } => {
                let Some(served) = self.open.get_mut(&responder) else { return };
                assert_eq!(served.received, served.plan.client_items, "items were lost");
                served.is_finished = true;
                self.advance(cx, responder);
            }
            Event::StreamReady { end: StreamEnd::Server(call), .. } => self.advance(cx, call),
            Event::Cancelled { responder, .. } => drop(self.open.remove(&responder)),
            _ => {}
        }
    }
}
