//! Handing the completion queues' entries to their links.

use std::collections::HashMap;
use std::sync::Arc;

use super::card::CardQueue;
use super::completions::{Completion, Completions, Entries, KeptCompletion};
use super::link::{Due, Link};
use crate::Transport;
use crate::base::unlikely;
use crate::transport::{Links, Local};

/// More than a queue pair can complete before it has a link. Older ones are of failed attempts.
const MAX_EARLY: usize = 1024;

/// Completions that came before their link did, by its slot.
type Early = HashMap<usize, Vec<KeptCompletion>>;

#[derive(Default)]
pub(crate) struct Poller {
    /// Each with whether it is armed.
    pub(super) cards: Vec<(Arc<CardQueue>, bool)>,
    early: Early,
}

impl Poller {
    /// Takes a batch from each queue, and says whether there was any.
    #[inline(never)]
    fn poll_cards(&mut self, links: &mut impl Links) -> bool {
        let (mut batch, mut has_found) = (Entries::new(), false);
        for (card, _) in &self.cards {
            let completions = card.poll(&mut batch);
            has_found |= !completions.is_empty();
            hand_out_all(links, completions, card, &mut self.early);
        }
        has_found
    }
}

#[inline(never)]
fn hand_out_all(
    links: &mut impl Links,
    completions: Completions<'_>,
    card: &Arc<CardQueue>,
    early: &mut Early,
) {
    for completion in completions.iter() {
        if !hand_out(links, completion) && links.is_connecting(completion.index()) {
            keep_early(early, card, completion);
        }
    }
}

#[cold]
fn keep_early(all: &mut Early, card: &Arc<CardQueue>, completion: Completion<'_>) {
    let (early, owner) = (all.entry(completion.index()).or_default(), completion.owner());
    if completion.len() > 0 && early.last().is_none_or(|last| last.get().owner() != owner) {
        card.clone().on_early_arrival(owner);
    }
    if early.len() == 2 * MAX_EARLY {
        early.drain(..MAX_EARLY);
    }
    early.push(completion.keep());
}

/// Says whether its slot has a link.
#[inline(always)]
fn hand_out(links: &mut impl Links, completion: Completion<'_>) -> bool {
    let index = completion.index();
    let Some(due) = links.get::<Link>(index).map(|link| link.complete(completion)) else {
        return false;
    };
    links.wake(index);
    follow_up(links, index, due);
    true
}

/// Says whether it was a plain packet for a link that is awake. Otherwise it changes nothing.
#[inline(always)]
fn hand_out_plain(links: &mut impl Links, completion: Completion<'_>) -> bool {
    let index = completion.index();
    let due = links.get_awake::<Link>(index).and_then(|link| link.take_plain_packet(completion));
    due.map(|due| follow_up(links, index, due)).is_some()
}

#[inline(always)]
fn follow_up(links: &mut impl Links, index: usize, due: Due) {
    match due {
        Due::Nothing => {}
        Due::Results => links.note_results(index),
        Due::Tending => {
            unlikely();
            links.nudge(index);
        }
    }
}

impl crate::transport::Poller for Poller {
    /// A lone packet on the only card takes no loop and no call.
    #[inline(always)]
    fn poll(&mut self, links: &mut impl Links) -> bool {
        let card = match &self.cards[..] {
            [] => return false,
            [(only, _)] => only,
            _ => return self.poll_cards(links),
        };
        let mut batch = Entries::new();
        let completions = card.queue.poll(&mut batch);
        if completions.lone().is_some_and(|lone| hand_out_plain(links, lone)) {
            return true;
        }
        unlikely();
        let has_found = !completions.is_empty();
        if has_found {
            hand_out_all(links, completions, card, &mut self.early);
        }
        has_found | (card.has_retiring() && self.poll_cards(links))
    }

    fn poll_while_resting(&mut self, links: &mut impl Links) -> bool {
        !self.cards.is_empty() && self.poll_cards(links)
    }

    fn drain(&mut self, links: &mut impl Links) {
        let Some(capacity) = self.cards.iter().map(|(card, _)| card.capacity).max() else {
            return;
        };
        for _ in 0..=capacity / Entries::LEN {
            if !self.poll_cards(links) {
                break;
            }
        }
    }

    fn on_open(&mut self, links: &mut impl Links, index: usize) {
        for completion in self.early.remove(&index).unwrap_or_default() {
            hand_out(links, completion.get());
        }
    }

    /// A queue reports only completions that come after it is armed, so the rest are taken in.
    fn arm(&mut self, links: &mut impl Links) {
        for (card, is_armed) in self.cards.iter_mut().filter(|(_, is_armed)| !is_armed) {
            card.queue.arm();
            *is_armed = true;
        }
        self.drain(links);
    }

    fn on_ready(&mut self, _links: &mut impl Links, token: u64) {
        if Local::value_of(token, Transport::Rdma).is_some() {
            for (card, is_armed) in &mut self.cards {
                // A removed device's channel stays readable for ever.
                let event = card.queue.take_event().inspect_err(|_| card.queue.unwatch());
                *is_armed &= !event.unwrap_or(false);
            }
        }
    }
}
