//! The peer's one-sided requests. Each is checked against the window that its slot has when it comes.
//! One that finds none reaches nothing, even if its generation is granted before it ends.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use super::input::PayloadSink;
use super::output::{Output, WindowUse};
use super::record::{MAX_REQUESTS, Record, Request, Verb, WindowOffset};
use crate::memory::{check_range, check_word, compare_swap};
use crate::wire::Violation;
use crate::{Rights, Window};

enum Owed {
    Answer(Option<u64>),
    /// The bytes are taken from the window as they are sent.
    Read(WindowOffset, usize),
}

#[derive(Default)]
pub(super) struct Serving {
    /// By slot, each with its generation.
    granted: Vec<Option<(u32, Window)>>,
    owed: VecDeque<Owed>,
    /// Whether the write whose bytes are arriving was checked against a window.
    is_write_checked: bool,
    /// The requests that have come since the worker last counted them.
    pub(super) served: usize,
}

fn range(place: WindowOffset, len: usize) -> Range<usize> {
    place.offset..place.offset + len
}

impl Serving {
    pub(super) fn grant(&mut self, slot: u8, generation: u32, window: &Window) {
        let slot = usize::from(slot);
        self.granted.resize(self.granted.len().max(slot + 1), None);
        self.granted[slot] = Some((generation, window.clone()));
        self.owed.reserve(MAX_REQUESTS - self.owed.len());
    }

    pub(super) fn withdraw(&mut self, slot: u8) {
        self.granted[usize::from(slot)] = None;
    }

    fn window(&self, place: WindowOffset) -> Option<&Window> {
        let (generation, window) = self.granted.get(usize::from(place.slot))?.as_ref()?;
        (*generation == place.generation).then_some(window)
    }

    /// Checks a request, and carries it out unless it is a write, whose bytes are still to come.
    pub(super) fn on_request(&mut self, Request { place, verb }: Request) -> Result<(), Violation> {
        if self.owed.len() == MAX_REQUESTS {
            return Err("the peer has too many requests unanswered");
        } else if usize::from(place.slot) >= self.granted.len() {
            return Err("the peer asked for a window that it was never granted");
        }
        self.served += 1;
        let window = self.window(place);
        window.map_or(Ok(()), |window| check(window, place.offset, verb))?;
        let word = || window.map(|window| window.mapping().atomic(place.offset));
        let owed = match verb {
            Verb::Write { .. } => {
                self.is_write_checked = window.is_some();
                return Ok(());
            }
            Verb::Read { len } => window.map_or(Owed::Answer(None), |_| Owed::Read(place, len)),
            Verb::CompareSwap { expected, new } => {
                Owed::Answer(word().map(|word| compare_swap(word, expected, new)))
            }
            Verb::FetchAdd(addend) => {
                Owed::Answer(word().map(|word| word.fetch_add(addend, SeqCst)))
            }
        };
        self.owed.push_back(owed);
        Ok(())
    }

    /// Where the last `left` bytes of a write of `len` go.
    pub(super) fn sink(&self, place: WindowOffset, len: usize, left: usize) -> PayloadSink<'_> {
        self.window(place)
            .filter(|_| self.is_write_checked)
            .map_or(PayloadSink::Nowhere, |window| {
                PayloadSink::Window(window, place.offset + len - left..place.offset + len)
            })
    }

    /// All of a write's bytes have come. Says whether they have all landed.
    pub(super) fn end_write(&mut self, place: WindowOffset) -> bool {
        let has_landed = self.is_write_checked && self.window(place).is_some();
        self.owed.push_back(Owed::Answer(has_landed.then_some(0)));
        has_landed
    }

    #[inline]
    pub(super) fn has_output(&self) -> bool {
        !self.owed.is_empty()
    }

    pub(super) fn fill(&mut self, output: &mut Output) {
        while output.has_room()
            && let Some(owed) = self.owed.pop_front()
        {
            let value = match owed {
                Owed::Answer(value) => value,
                Owed::Read(place, len) => self.window(place).map(|window| {
                    output.push(Record::Data { len });
                    output.push_window(window, WindowUse::Slot(place.slot), range(place, len));
                    0
                }),
            };
            output.push(Record::Answer(value));
        }
    }
}

fn check(window: &Window, offset: usize, verb: Verb) -> Result<(), Violation> {
    let (right, fits) = match verb {
        Verb::Read { len } => (Rights::READ, check_range(offset, len, window.size())),
        Verb::Write { len, .. } => (Rights::WRITE, check_range(offset, len, window.size())),
        Verb::CompareSwap { .. } | Verb::FetchAdd(_) => {
            (Rights::ATOMIC, check_word(offset, window.size()))
        }
    };
    let is_allowed = fits.is_ok() && window.rights().contains(right);
    if is_allowed { Ok(()) } else { Err("the peer's operation is beyond its window or its rights") }
}
