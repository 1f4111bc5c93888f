//! What has been published, and the checks of one subscription against that.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use sidelane::{Ending, Lag, SubscribeOptions, TopicOptions};

use crate::ledger::{Ledger, content, length};

/// The first has messages of every size, and the second small ones.
pub const NAMES: [&str; 2] = ["frames", "quotes"];

/// One opening of a topic. Its messages begin with its place among all of them.
pub struct Opening {
    pub name: usize,
    pub next: u64,
    pub is_closed: bool,
}

pub struct Record {
    pub ledger: Rc<Ledger>,
    pub openings: RefCell<Vec<Opening>>,
    /// By instance.
    known: RefCell<HashMap<u64, usize>>,
}

impl Record {
    pub fn new(longest: usize) -> Rc<Self> {
        let (openings, known) = Default::default();
        Rc::new(Self { ledger: Ledger::new(longest), openings, known })
    }

    pub fn open(&self, name: usize) -> usize {
        self.openings.borrow_mut().push(Opening { name, next: 1, is_closed: false });
        self.openings.borrow().len() - 1
    }

    pub fn message(&self, opening: usize, sequence: u64) -> Vec<u8> {
        let key = (opening as u64) << 32 | sequence;
        let longest = [self.ledger.longest, 300][self.openings.borrow()[opening].name];
        [&opening.to_le_bytes(), content(length(&mut Rng::with_seed(key), longest), key)].concat()
    }

    /// The next number of the last opening of this name, unless that is closed.
    pub fn next_if_open(&self, name: usize) -> Option<u64> {
        let openings = self.openings.borrow();
        let last = openings.iter().rfind(|opening| opening.name == name)?;
        (!last.is_closed).then_some(last.next)
    }

    /// No opening of this name has come further.
    fn furthest(&self, name: usize) -> u64 {
        let openings = self.openings.borrow();
        openings.iter().filter(|it| it.name == name).map(|it| it.next).max().unwrap_or(1)
    }
}

pub fn topic_options(random: &mut Rng) -> TopicOptions {
    let options = TopicOptions::new().across_workers().backlog([1, 8, 4096][random.usize(..3)]);
    options.history([0, 1, 20, 120][random.usize(..4)])
}

/// Checks one subscription's events.
pub struct Follower {
    record: Rc<Record>,
    pub name: usize,
    pub lag: Lag,
    pub options: SubscribeOptions,
    waits: bool,
    /// The number that it asked for, and the instance that it asked that of.
    asked: Option<(Option<u64>, u64)>,
    /// The instance and the next number.
    pub position: Option<(u64, u64)>,
    /// What was published before this may be gone from the history.
    pub joined_at: u64,
}

impl Follower {
    /// `earlier` is the name and the position of a subscription that has ended.
    pub fn new(
        record: &Rc<Record>,
        random: &mut Rng,
        earlier: Option<(usize, (u64, u64))>,
    ) -> Self {
        let lags = [Lag::Hold, Lag::Hold, Lag::Skip, Lag::Latest, Lag::Latest, Lag::Disconnect];
        let (lag, waits) = (lags[random.usize(..6)], random.bool());
        let name = earlier.map_or(random.usize(..2), |(name, _)| name);
        let options = SubscribeOptions::new(lag);
        let options = if waits { options.wait_for_topic() } else { options };
        let sequence = random.u64(1..record.next_if_open(name).unwrap_or(1) + 10);
        let (options, asked) = match (earlier, random.u8(..4)) {
            (Some((_, (instance, next))), _) => {
                (options.resume(instance, next), Some((Some(instance), next)))
            }
            (None, 0) => (options, None),
            (None, 1) => (options.start_at_latest(), None),
            (None, _) => (options.start_at(sequence), Some((None, sequence))),
        };
        Self {
            record: record.clone(),
            name,
            lag,
            options,
            waits,
            asked,
            position: None,
            joined_at: 0,
        }
    }

    pub fn on_start(&mut self, instance: u64, first: u64) {
        let expected = self.asked.map(|(of, next)| match of {
            Some(other) if other != instance => 1,
            _ => next,
        });
        assert_eq!(expected.unwrap_or(first), first, "it starts elsewhere than it asked");
        self.position = Some((instance, first));
        self.joined_at = self.record.furthest(self.name);
    }

    /// The number that it asked to start at.
    pub fn first_asked(&self) -> Option<u64> {
        self.asked.map(|(_, sequence)| sequence)
    }

    pub fn on_restart(&mut self, instance: u64, first: u64) {
        assert!(first == 1 && self.position.is_none_or(|(earlier, _)| earlier != instance));
        self.position = Some((instance, first));
        self.record.ledger.note("restart", self.name);
    }

    fn advance(&mut self, sequences: Range<u64>) -> u64 {
        let (instance, next) = self.position.as_mut().expect("it has started");
        assert_eq!(*next, sequences.start, "an update was lost or repeated");
        *next = sequences.end;
        *instance
    }

    pub fn on_message(&mut self, sequence: u64, body: &[u8]) {
        let instance = self.advance(sequence..sequence + 1);
        let opening = usize::from_le_bytes(body.as_chunks().0[0]);
        let known = *self.record.known.borrow_mut().entry(instance).or_insert(opening);
        assert!(known == opening && self.record.openings.borrow()[opening].name == self.name);
        assert!(body == self.record.message(opening, sequence), "an update was changed");
        let what = match self.lag {
            Lag::Latest => "latest update",
            _ if sequence < self.joined_at && self.asked.is_some() => "update from the past",
            _ => "update",
        };
        self.record.ledger.note(what, (opening, sequence));
    }

    pub fn on_gap(&mut self, sequences: Range<u64>) {
        let may_skip = matches!(self.lag, Lag::Skip | Lag::Latest);
        assert!(may_skip || sequences.end <= self.joined_at, "{:?} missed {sequences:?}", self.lag);
        self.record.ledger.note(if may_skip { "gap" } else { "gone from history" }, sequences.end);
        self.advance(sequences);
    }

    pub fn on_end(&self, ending: Ending) {
        match ending {
            Ending::NoSuchTopic => assert!(!self.waits),
            Ending::TooSlow => assert_eq!(self.lag, Lag::Disconnect),
            Ending::TopicClosed | Ending::Unsubscribed | Ending::ConnectionClosed => {}
            other => panic!("{other}"),
        }
        self.record.ledger.note("subscription ended", ending as u8);
    }

    /// The topic has closed, and this has had all its events.
    pub fn check_it_had_all(&self) {
        let Some((instance, next)) = self.position else { return };
        let opening = self.record.known.borrow().get(&instance).copied();
        let end = opening.map_or(0, |opening| self.record.openings.borrow()[opening].next);
        assert!(next >= end, "{:?} lost the last updates, {next}..{end}", self.options);
    }

    /// Whether nothing is owed to it.
    pub fn is_up_to_date(&self) -> bool {
        match (self.position, self.record.next_if_open(self.name)) {
            (Some((_, next)), Some(end)) => next >= end,
            (None, None) => self.waits,
            _ => false,
        }
    }
}
