//! Callers that have yet to say a whole hello, and how many of them may wait.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::greeting::Greeting;
use super::tls::Cipher;
use crate::CloseReason;
use crate::wire::hello::{self, MAGIC};
use crate::wire::refusal::Refusal;

/// A client's first message comes with its connection, so only strangers and rare delays wait for one.
const MAX_STRANGERS: usize = 64;

pub(super) struct Caller {
    pub(super) greeting: Greeting,
    pub(super) address: SocketAddr,
    pub(super) hello: Vec<u8>,
    /// The answer to its hello, if that is already known. Over TLS it cannot be given sooner.
    pub(super) refusal: Option<Refusal>,
    deadline: Instant,
}

impl Caller {
    pub(super) fn new(
        greeting: Greeting,
        address: SocketAddr,
        patience: Duration,
        refusal: Option<Refusal>,
    ) -> Self {
        Self { greeting, address, hello: Vec::new(), refusal, deadline: Instant::now() + patience }
    }

    /// Says whether it has said all that it needs to: a hello, or the start of something else.
    pub(super) fn has_spoken(&mut self) -> Result<bool, CloseReason> {
        let is_whole = self.greeting.read_up_to(&mut self.hello, hello::LEN)?;
        Ok(is_whole || self.hello.iter().zip(MAGIC).any(|(byte, ours)| *byte != ours))
    }

    pub(super) fn turn_away(mut self, refusal: &Refusal) {
        tracing::debug!(address = %self.address, ?refusal, "turned a stranger away");
        self.greeting.refuse(refusal);
    }
}

/// Two lines, in each of which the oldest makes way for a new one. Callers are known by their keys,
/// which rise with time.
#[derive(Default)]
pub(super) struct Waiting {
    strangers: BTreeMap<usize, Caller>,
    /// Those whose first message of TLS was answered. Every client of TLS waits here for a round trip,
    /// so the line is longer, and strangers do not push it out.
    handshakes: BTreeMap<usize, Caller>,
    max_handshakes: usize,
}

impl Waiting {
    pub(super) fn allow_handshakes(&mut self, count: usize) {
        self.max_handshakes = self.max_handshakes.max(count).max(MAX_STRANGERS);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.strangers.is_empty() && self.handshakes.is_empty()
    }

    /// Gives the one that has to make way, if its line is full.
    pub(super) fn insert(&mut self, key: usize, caller: Caller) -> Option<Caller> {
        let (line, most) =
            match caller.greeting.cipher.as_ref().is_some_and(Cipher::has_heard_hello) {
                true => (&mut self.handshakes, self.max_handshakes),
                false => (&mut self.strangers, MAX_STRANGERS),
            };
        line.insert(key, caller);
        (line.len() > most).then(|| line.pop_first())?.map(|(_, oldest)| oldest)
    }

    pub(super) fn remove(&mut self, key: usize) -> Option<Caller> {
        self.strangers.remove(&key).or_else(|| self.handshakes.remove(&key))
    }

    pub(super) fn pop_least_promising(&mut self) -> Option<Caller> {
        self.strangers.pop_first().or_else(|| self.handshakes.pop_first()).map(|(_, oldest)| oldest)
    }

    /// The oldest caller's key and deadline.
    pub(super) fn next_deadline(&self) -> Option<(usize, Instant)> {
        let firsts = [&self.strangers, &self.handshakes].map(BTreeMap::first_key_value);
        firsts.into_iter().flatten().map(|(key, caller)| (*key, caller.deadline)).min()
    }
}
