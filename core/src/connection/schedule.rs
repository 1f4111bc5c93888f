//! Which connections a poll looks at: the hot ones every turn, and a cold one when its peer knocks or its
//! poller reports it. Those of which nothing would tell are swept, a few at a time.
//!
//! A connection also stays armed, and cold, from one sleep until it has something to do. So a sleep
//! costs time for the connections that were used since the last one, not for all of them.

use std::mem::{replace, take};

use sidelane_polling::cycles;

use super::Connections;
use crate::memory::Tab;
use crate::transport::{Knock, Link, Links, WatchedWord};

/// This many connections stay hot however quiet they are. Each costs every turn a few nanoseconds,
/// and spares its next message the knock.
const ALWAYS_HOT: usize = 4;
/// The turns in a spell. With more than `ALWAYS_HOT` hot, a connection goes cold after two to three idle spells. Its
/// peer is asked to knock one spell earlier, which is ample time for a frame in flight to arrive.
const TURNS_PER_SPELL: u32 = 1024;
/// With none to sweep, one cold connection is still looked at in so many turns, since any peer can spoil
/// another's knock.
const TURNS_PER_CHECK: u32 = 64;
/// So that peers which never stop knocking cannot hold a turn up.
const KNOCKS_IN_A_TURN: usize = 64;
/// So many turns in a row with nothing to do are a lull. With fewer, a sweep would delay the answer that
/// a round trip waits for.
const LULL: u32 = 64;
/// Cold connections looked at in a turn of a lull. More would find a cold one's message sooner, and
/// a hot one's later.
const LOOKS_IN_LULL: usize = 32;
/// Cold connections looked at after a turn with work, plus one for each frame or event of that turn.
const LOOKS_AFTER_WORK: usize = 2;
/// The extra cost, in looks, of sweeping a connection that turns out to have no work, as when it still
/// waits for room. At 0, 32 frozen subscribers cost a healthy client two fifths of its calls.
const LOOKS_IN_VAIN: usize = 28;
/// Once closing connections have produced this many events in a turn, plus eight for each hot connection, further
/// closes wait for the next turn. The eight keep those extra turns from costing more than the closes themselves.
const CLOSING_EVENTS: usize = 1024;

/// When a connection is [tended](super::tend), from the least often.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Attention {
    #[default]
    None,
    /// In turns that deliver, or in which its link [has results](Link::has_unreported_work).
    Results,
    /// In every turn that serves it.
    Chores,
    /// Likewise, and at least once more before the endpoint may sleep.
    Due,
}

impl Attention {
    /// What a link needs while it [waits](Link::is_waiting).
    #[inline(always)]
    pub(super) fn for_waiting(link: &impl Link) -> Self {
        if link.shows_what_it_awaits() { Self::Results } else { Self::Chores }
    }
}

/// What the schedule knows of one connection.
#[derive(Default)]
pub(super) struct Marks {
    /// It has done something since the hot list was last thinned.
    pub(super) is_active: bool,
    /// Its peer would wake the endpoint.
    is_armed: bool,
    is_asked_to_knock: bool,
    /// It is cold, and only the sweep would find its work.
    is_swept: bool,
    pub(super) attention: Attention,
    /// Its next frame cannot be delivered until it is nudged, or its blocker has passed.
    pub(super) is_blocked: bool,
}

impl Marks {
    /// Raises the connection's attention to at least this. While it has a link, only tending lowers it.
    #[inline(always)]
    pub(super) fn attend(&mut self, attention: Attention) {
        self.attention = self.attention.max(attention);
    }

    #[inline(always)]
    pub(super) fn is_attended(&self) -> bool {
        self.attention != Attention::None
    }

    #[inline(always)]
    pub(super) fn has_chores(&self) -> bool {
        self.attention >= Attention::Chores
    }

    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        self.attention == Attention::Due
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    pub(super) hot: Vec<usize>,
    /// A vacant slot stays here until the next sleep, since a search would cost each close more.
    unarmed: Vec<usize>,
    /// Slots that can be used again, and those that can once their last event is out.
    pub(super) free: Vec<usize>,
    vacated: Vec<usize>,
    /// One for each slot. They are apart from the connections, so that a sweep reads little memory.
    pub(super) words: Vec<WatchedWord>,
    /// Likewise for ticks: the slots that they pass over.
    pub(super) dormant: Vec<bool>,
    cursor: usize,
    /// The connections that are swept, and the slots that are yet to be looked at since knocks were missed.
    swept: usize,
    unswept: usize,
    /// The word that peers knock on, as it was last heard.
    knocks: u64,
    /// Some hot connection has been asked to knock.
    has_asked: bool,
    /// Looks that were taken beyond those of their turn.
    debt: usize,
    turns: u32,
    quiet_turns: u32,
    /// The last turn in which connections ended, and the events that came of that.
    finishing: (u32, usize),
    /// A connection whose stream this turn has caught up with, and the cycles to rest for.
    pub(super) resting: Option<(usize, u32)>,
}

impl Schedule {
    /// Takes in a new connection, which is cold, in one of so many slots. `previous` are the marks of
    /// the last one in its slot.
    pub(super) fn add(&mut self, index: usize, slots: usize, previous: Option<Marks>) {
        self.words.resize_with(slots, WatchedWord::default);
        self.dormant.resize(slots, false);
        // So that the data path never has to grow these.
        for list in [&mut self.hot, &mut self.unarmed] {
            list.reserve(slots - list.len());
        }
        if previous.is_none_or(|marks| marks.is_armed) {
            self.unarmed.push(index);
        }
    }

    /// Whether one more connection may end in this turn.
    pub(super) fn may_finish(&self) -> bool {
        self.finishing.0 != self.turns || self.finishing.1 < CLOSING_EVENTS + 8 * self.hot.len()
    }

    /// Counts the events that a connection's end has given.
    pub(super) fn note_finished(&mut self, events: usize) {
        let earlier = if self.finishing.0 == self.turns { self.finishing.1 } else { 0 };
        self.finishing = (self.turns, earlier + events);
    }

    pub(super) fn vacate(&mut self, index: usize, marks: &mut Marks) {
        self.swept -= usize::from(take(&mut marks.is_swept));
        self.vacated.push(index);
        self.dormant[index] = false;
        // This lets go of the link's memory, so that the control thread is the one to unmap it.
        self.words[index] = WatchedWord::default();
    }

    /// Moves on by up to `most` slots, and stops at the first in which something may have happened.
    #[inline]
    fn next_changed(&mut self, most: usize) -> Option<usize> {
        let start = if self.cursor < self.words.len() { self.cursor } else { 0 };
        let end = self.words.len().min(start + most);
        let found = self.words[start..end].iter().position(WatchedWord::has_changed);
        self.cursor = found.map_or(end, |at| start + at + 1);
        self.unswept = self.unswept.saturating_sub(self.cursor - start);
        found.map(|at| start + at)
    }
}

impl Connections {
    /// Has the connection served every turn.
    #[inline(always)]
    pub(crate) fn heat(&mut self, index: usize) {
        if !self.slots[index].state().is_hot {
            self.heat_cold(index);
        }
    }

    fn heat_cold(&mut self, index: usize) {
        if !self.slots[index].is_vacant() {
            self.change(index, |state| state.is_hot = true);
            self.slots[index].marks.is_active = true;
            self.schedule.hot.push(index);
            self.schedule.words[index].fix(false);
            self.schedule.dormant[index] = false;
            self.schedule.swept -= usize::from(take(&mut self.slots[index].marks.is_swept));
            self.disarm(index);
        }
    }

    pub(super) fn disarm(&mut self, index: usize) {
        let conn = &mut self.slots[index];
        let was_armed = take(&mut conn.marks.is_armed);
        if take(&mut conn.marks.is_asked_to_knock) || was_armed {
            conn.link.iter_mut().for_each(|link| link.disarm());
        }
        if was_armed {
            self.schedule.unarmed.push(index);
        }
    }

    /// Has the connection looked at afresh, and tended, before the endpoint next sleeps.
    #[inline]
    pub(crate) fn nudge(&mut self, index: usize) {
        let conn = &mut self.slots[index];
        if !conn.is_vacant() {
            (conn.marks.attention, conn.marks.is_blocked) = (Attention::Due, false);
            self.heat(index);
        }
    }

    /// Lets go of every send that was held back for batching.
    pub(crate) fn flush(&mut self) {
        for index in &self.schedule.hot {
            let conn = &mut self.slots[*index];
            conn.link.iter_mut().for_each(|link| link.flush());
            conn.look_for_progress(&mut self.timing);
        }
    }

    /// Moves connections between the hot list and the cold rest, and frees slots, after a turn.
    #[inline(always)]
    pub(crate) fn rotate(&mut self, work: usize) {
        // A sole connection that is hot, and has not ended, needs none of it.
        if self.slots.len() > 1 || self.schedule.hot.len() <= self.schedule.vacated.len() {
            self.rotate_several(work);
        }
    }

    #[inline]
    fn rotate_several(&mut self, work: usize) {
        if !self.schedule.vacated.is_empty() {
            self.free_vacated();
        }
        self.schedule.turns = self.schedule.turns.wrapping_add(1);
        if self.schedule.turns.is_multiple_of(TURNS_PER_SPELL)
            && (self.schedule.hot.len() > ALWAYS_HOT || self.schedule.has_asked)
        {
            self.schedule.has_asked = false;
            self.cool(Self::stays_hot, false);
        }
        let Schedule { hot, free, quiet_turns, knocks, .. } = &mut self.schedule;
        *quiet_turns = if work > 0 { 0 } else { LULL.min(*quiet_turns + 1) };
        if self.slots.len() <= free.len() + hot.len() {
            return;
        }
        if self.endpoint.local.knocks.has_any_since(*knocks) {
            self.answer_knocks();
        }
        let Schedule { ref hot, quiet_turns, turns, swept, unswept, .. } = self.schedule;
        match quiet_turns {
            _ if swept + unswept == 0 && turns.is_multiple_of(TURNS_PER_CHECK) => self.sweep(1),
            _ if swept + unswept == 0 => {}
            0 => self.sweep(LOOKS_AFTER_WORK + work),
            // A program that seldom polls must not wait for a lull.
            quiet_turns if quiet_turns == LULL || hot.is_empty() => self.sweep(LOOKS_IN_LULL),
            _ => {}
        }
    }

    #[inline(never)]
    fn answer_knocks(&mut self) {
        for _ in 0..KNOCKS_IN_A_TURN {
            match self.endpoint.local.knocks.next(&mut self.schedule.knocks) {
                Some(Knock::Slot(index)) if index < self.slots.len() => {
                    // One that is still hot must ask anew before it goes cold.
                    self.slots[index].marks.is_active = true;
                    self.heat(index);
                }
                Some(_) => self.schedule.unswept = self.slots.len(),
                None => return,
            }
        }
    }

    /// At the end of a spell.
    fn stays_hot(&mut self, index: usize) -> bool {
        let conn = &mut self.slots[index];
        if take(&mut conn.marks.is_active) || conn.marks.is_due() {
            self.disarm(index);
        } else if replace(&mut conn.marks.is_asked_to_knock, true) {
            return false;
        } else {
            conn.link.iter_mut().for_each(|link| link.ask_to_knock());
            self.schedule.has_asked = true;
        }
        true
    }

    #[cold]
    fn free_vacated(&mut self) {
        let Schedule { hot, free, vacated, .. } = &mut self.schedule;
        hot.retain(|index| !self.slots[*index].is_vacant());
        free.append(vacated);
    }

    #[inline(never)]
    fn sweep(&mut self, allowed: usize) {
        let debt = self.schedule.debt;
        let mut looks = allowed.saturating_sub(debt);
        self.schedule.debt = debt.saturating_sub(allowed);
        while let Some(index) = self.schedule.next_changed(looks) {
            // `has_work` costs more than reading a word, so it counts as four looks.
            let mut cost = 4;
            match self.has_work(index) {
                true => self.heat(index),
                false => cost += LOOKS_IN_VAIN,
            }
            self.schedule.debt = cost.saturating_sub(looks.max(4));
            looks = looks.saturating_sub(cost);
        }
    }

    /// Takes connections off the hot list. `is_midway` means during a poll, when they may have work that no
    /// watched word shows.
    fn cool(&mut self, stays_hot: fn(&mut Self, usize) -> bool, is_midway: bool) {
        self.flush();
        let mut hot = take(&mut self.schedule.hot);
        hot.retain(|&index| {
            if stays_hot(self, index) {
                return true;
            }
            self.change(index, |state| state.is_hot = false);
            let (conn, word) = (&mut self.slots[index], &mut self.schedule.words[index]);
            let needs_closer_look = is_midway || conn.marks.is_attended();
            word.fix(needs_closer_look);
            conn.marks.is_swept =
                needs_closer_look || conn.link.as_ref().is_some_and(|link| link.watch(word));
            self.schedule.swept += usize::from(conn.marks.is_swept);
            false
        });
        self.schedule.hot = hot;
    }

    /// Leaves a stream that this turn has caught up with alone for a moment, unless anything else
    /// comes up. `poll` says whether a poller has found something.
    #[inline(always)]
    pub(crate) fn rest(&mut self, poll: impl FnMut(&mut Self) -> bool) {
        if let Some((streaming, length)) = self.schedule.resting {
            self.rest_for(streaming, length.into(), poll);
        }
    }

    #[inline(never)]
    fn rest_for(&mut self, streaming: usize, length: u64, mut poll: impl FnMut(&mut Self) -> bool) {
        self.schedule.resting = None;
        let start = cycles();
        while cycles().wrapping_sub(start) < length {
            let has_other_work = (0..self.schedule.hot.len()).any(|at| {
                let index = self.schedule.hot[at];
                index != streaming && self.has_work(index)
            });
            if has_other_work || poll(self) || !self.endpoint.queues.doorbell.is_quiet() {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// The last look before a sleep, once the pollers are armed. Says whether the endpoint may
    /// sleep. `is_polling` if a handler is the one to ask.
    pub(crate) fn fall_asleep(&mut self, is_polling: bool) -> bool {
        for at in 0..self.schedule.unarmed.len() {
            let index = self.schedule.unarmed[at];
            if self.has_work(index) {
                self.heat(index);
                return false;
            }
        }
        if !self.events.is_empty() || !self.endpoint.queues.doorbell.prepare_sleep() {
            return false;
        }
        self.cool(|_, _| false, is_polling);
        self.schedule.unarmed.drain(..).for_each(|index| self.slots[index].marks.is_armed = true);
        self.timing.fall_asleep();
        true
    }
}

impl Links for Connections {
    #[inline(always)]
    fn get<L: Link>(&mut self, index: usize) -> Option<&mut L> {
        L::of(&mut self.slots.get_mut(index)?.link)
    }

    #[inline]
    fn with_tab<L: Link>(&mut self, index: usize) -> Option<(&mut L, Tab<'_>)> {
        self.slots.get_mut(index)?.with_tab(&mut self.account)
    }

    fn each_unarmed<L: Link>(&mut self, mut visit: impl FnMut(&mut L)) {
        for index in &self.schedule.unarmed {
            L::of(&mut self.slots[*index].link).map(&mut visit);
        }
    }

    fn is_connecting(&self, index: usize) -> bool {
        self.slots.get(index).is_some_and(|conn| conn.is_connecting())
    }

    #[inline(always)]
    fn wake(&mut self, index: usize) {
        match self.slots[index].marks.is_attended() {
            true => self.nudge(index),
            false => self.heat(index),
        }
    }

    #[inline(always)]
    fn get_awake<L: Link>(&mut self, index: usize) -> Option<&mut L> {
        let conn = self.slots.get_mut(index)?;
        // Only a hot connection is sendable.
        if conn.is_sendable() && !conn.marks.is_attended() { L::of(&mut conn.link) } else { None }
    }

    #[inline]
    fn note_results(&mut self, index: usize) {
        self.slots[index].marks.attend(Attention::Results);
    }

    #[inline]
    fn nudge(&mut self, index: usize) {
        Self::nudge(self, index);
    }
}
