//! The connections that carry a run's traffic: beginning operations on them in turn, and checking
//! what comes back.
//!
//! Operations are numbered from 0 over all the lanes. Since the turns are strict and each lane
//! answers in order, an answer's number follows from its lane's count.

use std::cell::Cell;

use sidelane::{Buf, ConnId, Context, Error, Message, Outcome, PerConnection, RemoteWindow};

use crate::payload::{Pattern, Target};
use crate::protocol::{Terms, call_payload, send_payload, write_payload};
use crate::{Mode, Op, Workload};

pub(super) struct Lane {
    pub(super) conn: ConnId,
    pub(super) issued: u64,
    pub(super) completed: u64,
    pub(super) server_window: Option<RemoteWindow>,
    /// Where the server's writes land.
    target: Option<Target>,
    /// How many had been issued at the last tally, and the errors that the server had found.
    pub(super) tallied: u64,
    pub(super) server_errors: u64,
}

pub(super) struct Lanes {
    pub(super) all: Vec<Lane>,
    places: PerConnection<usize>,
    /// The lane whose turn it is.
    next: usize,
    pub(super) terms: Terms,
    pub(super) pattern: Pattern,
    /// Whether this side's writes announce themselves.
    pub(super) notifies: bool,
    /// Whether the server's writes have to be looked for. There is one lane then.
    pub(super) is_watching: bool,
    /// Waiting for `Writable` or `PoolReady`.
    pub(super) is_blocked: bool,
    in_flight: u64,
    most_in_flight: u64,
    most_on_a_lane: u64,
    /// The buffer of the last read, for the next.
    spare: Cell<Option<Buf>>,
    pub(super) errors: u64,
    pub(super) failure: Option<Error>,
}

impl Lanes {
    pub(super) fn new(workload: &Workload, terms: Terms) -> Self {
        let has_targets = (terms.op, terms.mode) == (Op::Write, Mode::Latency);
        Self {
            all: Vec::with_capacity(workload.connections),
            places: PerConnection::new(),
            next: 0,
            terms,
            pattern: terms.pattern(),
            notifies: false,
            is_watching: has_targets && !terms.notifies(terms.client_sleeps),
            is_blocked: false,
            in_flight: 0,
            most_in_flight: workload.most_in_flight().map_or(u64::MAX, |most| most as u64),
            most_on_a_lane: if workload.writes_hold_slots() {
                terms.slots as u64
            } else {
                u64::MAX
            },
            spare: Cell::default(),
            errors: 0,
            failure: None,
        }
    }

    pub(super) fn add(&mut self, conn: ConnId, target: Option<Target>) {
        self.places.insert(conn, self.all.len());
        self.all.push(Lane {
            conn,
            issued: 0,
            completed: 0,
            server_window: None,
            target,
            tallied: 0,
            server_errors: 0,
        });
    }

    pub(super) fn of(&mut self, conn: ConnId) -> Option<&mut Lane> {
        self.places.get(conn).map(|place| &mut self.all[*place])
    }

    /// The number of the next operation.
    pub(super) fn issued(&self) -> u64 {
        self.all.iter().map(|lane| lane.issued).sum()
    }

    /// Begins the next operation, and says whether it could.
    #[inline(always)]
    pub(super) fn issue(&mut self, cx: &mut Context<'_>) -> bool {
        let lane = &self.all[self.next];
        let has_room = self.in_flight < self.most_in_flight
            && lane.issued - lane.completed < self.most_on_a_lane;
        if self.is_blocked || !has_room || !self.issue_on(cx, self.next) {
            return false;
        }
        self.in_flight += 1;
        self.next = if self.next + 1 < self.all.len() { self.next + 1 } else { 0 };
        true
    }

    /// Sends up to `most` messages that get no answer, and returns how many.
    #[inline(never)]
    pub(super) fn send_in_turn(&mut self, cx: &mut Context<'_>, most: u64) -> u64 {
        let (pattern, mut left) = (self.pattern, most as usize);
        while left > 0 {
            let (first, end) = (self.next, self.all.len().min(self.next + left));
            for (at, lane) in self.all[first..end].iter_mut().enumerate() {
                if let Err(error) = send_payload(cx, lane.conn, &pattern, lane.issued + 1) {
                    self.next = first + at;
                    self.refused(cx, error);
                    return most - (left - at) as u64;
                }
                lane.issued += 1;
            }
            (self.next, left) = (if end < self.all.len() { end } else { 0 }, left - (end - first));
        }
        most
    }

    /// As `issue`, for a driver that keeps its own limit on one lane.
    #[inline(always)]
    pub(super) fn issue_on(&mut self, cx: &mut Context<'_>, place: usize) -> bool {
        let lane = &self.all[place];
        let outcome = match self.terms.op {
            Op::Send => send_payload(cx, lane.conn, &self.pattern, lane.issued + 1),
            Op::Call => call_payload(cx, lane.conn, &self.pattern, lane.issued + 1),
            _ => self.issue_one_sided(cx, lane),
        };
        match outcome {
            Ok(()) => self.all[place].issued += 1,
            Err(error) => self.refused(cx, error),
        }
        !self.is_blocked
    }

    fn issue_one_sided(&self, cx: &mut Context<'_>, lane: &Lane) -> sidelane::Result<()> {
        let (terms, sequence) = (&self.terms, lane.issued + 1);
        let Some(window) = &lane.server_window else { return Err(Error::Revoked) };
        let slot = terms.slot(sequence);
        match terms.op {
            Op::Write => write_payload(cx, (window, slot), self.pattern, sequence, self.notifies),
            Op::Read => {
                // Whatever the buffer held before must not pass for the answer.
                let mut buf = self.spare.take().map_or_else(|| cx.alloc(terms.size), Ok)?;
                self.pattern.fill(&mut buf, 0);
                Ok(cx.read(window, slot * terms.size, buf, sequence)?)
            }
            _ if terms.verify && sequence.is_multiple_of(2) => {
                cx.compare_swap(window, 0, sequence - 1, sequence, sequence)
            }
            _ => cx.fetch_add(window, 0, 1, sequence),
        }
    }

    #[cold]
    pub(super) fn refused(&mut self, cx: &mut Context<'_>, error: Error) {
        self.is_blocked = true;
        // A close brings its own reason.
        if !matches!(error, Error::Full | Error::PoolEmpty | Error::Closed) {
            self.failure = Some(error);
            cx.stop();
        }
    }

    /// Counts a lane's oldest operation as finished, and returns its number.
    #[inline(always)]
    fn complete(&mut self, place: usize, is_right: bool) -> Option<u64> {
        let (count, lane) = (self.all.len() as u64, &mut self.all[place]);
        let was_asked_for = lane.completed < lane.issued;
        self.errors += u64::from(!is_right || !was_asked_for);
        was_asked_for.then(|| {
            lane.completed += 1;
            self.in_flight = self.in_flight.saturating_sub(1);
            (lane.completed - 1) * count + place as u64
        })
    }

    /// Takes the answer to a send, a call or a verified write of a stream.
    #[inline(always)]
    pub(super) fn take_message(&mut self, message: &Message<'_>) -> Option<u64> {
        let place = *self.places.get(message.conn())?;
        let sequence = self.all[place].completed + 1;
        self.complete(place, self.terms.op == Op::Write || self.pattern.holds(message, sequence))
    }

    #[inline(always)]
    pub(super) fn take_outcome(
        &mut self,
        conn: ConnId,
        token: u64,
        outcome: Outcome,
    ) -> Option<u64> {
        let is_right = match outcome {
            Outcome::Read(buf) => {
                let is_right = self.pattern.holds(&buf, self.terms.slot(token) as u64 + 1);
                self.spare.set(Some(buf));
                is_right
            }
            Outcome::Previous(value) => value == token - 1,
            _ if self.terms.mode == Mode::Stream && !self.terms.verify => true,
            _ => return None,
        };
        self.complete(*self.places.get(conn)?, is_right)
    }

    pub(super) fn take_notice(&mut self, conn: ConnId, notice: u32) -> Option<u64> {
        let place = *self.places.get(conn)?;
        let is_right = self.has_write(place) && notice == (self.all[place].completed + 1) as u32;
        self.complete(place, is_right)
    }

    /// Takes the server's next write, if it comes unannounced and has landed.
    #[inline(always)]
    pub(super) fn take_watched_write(&mut self) -> Option<u64> {
        if self.is_watching && self.has_write(0) { self.complete(0, true) } else { None }
    }

    fn has_write(&mut self, place: usize) -> bool {
        let lane = &mut self.all[place];
        let sequence = lane.completed + 1;
        let slot = self.terms.slot(sequence);
        sequence <= lane.issued
            && lane.target.as_mut().is_some_and(|target| target.holds(slot, sequence))
    }
}
