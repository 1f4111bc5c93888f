//! What each call is meant to do, and the checks of what came of it. A call's method is its number here.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use sidelane::{CallError, Cause};

use crate::ledger::{Ledger, content, length, timeout};

pub const FAILED: u32 = 7;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Answer {
    Response,
    Failure,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub method: u32,
    pub is_streamed: bool,
    pub client_items: u32,
    pub server_items: u32,
    /// The server's items are the client's, forwarded.
    pub echoes: bool,
    pub answer: Answer,
    pub timeout: Duration,
    /// Nothing befalls it, so it must go as planned.
    pub is_undisturbed: bool,
}

struct Entry {
    plan: Plan,
    deadline: Option<Instant>,
    was_served: bool,
    was_never_sent: bool,
    is_over: bool,
}

pub struct Record {
    pub ledger: Rc<Ledger>,
    entries: RefCell<Vec<Entry>>,
}

impl Record {
    pub fn new(longest: usize) -> Rc<Self> {
        Rc::new(Self { ledger: Ledger::new(longest), entries: RefCell::default() })
    }

    pub fn new_plan(&self, random: &mut Rng, now: Instant) -> Plan {
        let (is_streamed, echoes) = (random.u8(..3) > 0, random.bool());
        let mut count = || if is_streamed { random.u32(..80) >> random.u32(..6) } else { 0 };
        let (client_items, is_undisturbed) = (count(), self.ledger.is_resting.get());
        let server_items = if echoes { client_items } else { count() };
        let timeout = if is_undisturbed { Duration::MAX } else { timeout(random) };
        let answer = match random.u8(..8) {
            0 if timeout < Duration::MAX => Answer::None,
            1 => Answer::Failure,
            _ => Answer::Response,
        };
        let method = self.entries.borrow().len() as u32;
        let plan = Plan {
            method,
            is_streamed,
            client_items,
            server_items,
            echoes,
            answer,
            timeout,
            is_undisturbed,
        };
        let deadline = now.checked_add(timeout);
        let (was_served, was_never_sent, is_over) = Default::default();
        self.entries.borrow_mut().push(Entry {
            plan,
            deadline,
            was_served,
            was_never_sent,
            is_over,
        });
        plan
    }

    fn bytes(&self, plan: Plan, kind: u64, number: u32) -> &'static [u8] {
        let key = u64::from(plan.method) << 32 | kind << 24 | u64::from(number);
        content(length(&mut Rng::with_seed(key), self.ledger.longest), key)
    }

    /// It is the response too, which a server forwards if it can.
    pub fn request(&self, plan: Plan) -> &'static [u8] {
        self.bytes(plan, 0, 0)
    }

    pub fn client_item(&self, plan: Plan, number: u32) -> &'static [u8] {
        self.bytes(plan, 1, number)
    }

    pub fn server_item(&self, plan: Plan, number: u32) -> &'static [u8] {
        self.bytes(plan, if plan.echoes { 1 } else { 2 }, number)
    }

    pub fn on_request(&self, method: u32, request: &[u8], deadline: Option<Instant>) -> Plan {
        let entry = &mut self.entries.borrow_mut()[method as usize];
        assert!(!std::mem::replace(&mut entry.was_served, true), "a call was served twice");
        assert!(!entry.was_never_sent, "a call that was never sent has been served");
        assert!(request == self.request(entry.plan), "a request was changed");
        assert_eq!(deadline.is_some(), entry.deadline.is_some(), "{:?}", entry.plan);
        assert!(deadline >= entry.deadline, "a server's deadline is early");
        self.ledger.note("request", method);
        entry.plan
    }

    /// `count` is how many have come before it.
    pub fn on_client_item(&self, plan: Plan, count: &mut u32, item: &[u8]) {
        assert!(*count < plan.client_items && item == self.client_item(plan, *count), "{plan:?}");
        self.ledger.note("client's item", plan.method);
        *count += 1;
    }

    pub fn on_server_item(&self, plan: Plan, count: &mut u32, item: &[u8]) {
        assert!(*count < plan.server_items && item == self.server_item(plan, *count), "{plan:?}");
        self.ledger.note(if plan.echoes { "forwarded item" } else { "server's item" }, plan.method);
        *count += 1;
    }

    /// The caller has its outcome, after so many items.
    pub fn on_end(&self, plan: Plan, items: u32, outcome: Result<&[u8], CallError>) {
        let entry = &mut self.entries.borrow_mut()[plan.method as usize];
        assert!(!std::mem::replace(&mut entry.is_over, true), "a call ended twice");
        let (what, answer) = match &outcome {
            Ok(response) => {
                assert!(*response == self.request(plan), "a response was changed");
                ("response", Some(Answer::Response))
            }
            Err(CallError::Failed { code: FAILED, .. }) => ("failure", Some(Answer::Failure)),
            Err(CallError::Failed { code: CallError::NOT_RELAYED, .. }) => ("not relayed", None),
            Err(CallError::Failed { code: CallError::IN_DOUBT, .. }) => ("in doubt", None),
            Err(CallError::Failed { code: CallError::OVERLOADED, .. }) => ("overloaded", None),
            Err(CallError::NeverSent(_)) => ("never sent", None),
            Err(CallError::OutcomeUnknown(Cause::TimedOut)) => ("call timed out", None),
            Err(CallError::OutcomeUnknown(Cause::Cancelled)) => ("call cancelled", None),
            Err(CallError::OutcomeUnknown(Cause::Closed(_))) => ("call cut off", None),
            Err(other) => panic!("{other} {plan:?}"),
        };
        match answer {
            Some(answer) => assert_eq!((answer, items), (plan.answer, plan.server_items)),
            None => assert!(!plan.is_undisturbed, "{outcome:?} {plan:?}"),
        }
        entry.was_never_sent = matches!(what, "never sent" | "not relayed");
        assert!(!(entry.was_never_sent && entry.was_served), "{outcome:?}, but it was served");
        self.ledger.note(what, plan.method);
    }

    pub fn open_calls(&self) -> Vec<Plan> {
        let entries = self.entries.borrow();
        entries.iter().filter(|entry| !entry.is_over).map(|entry| entry.plan).collect()
    }
}
