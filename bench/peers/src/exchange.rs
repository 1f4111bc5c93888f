//! The traffic, as `sidelane bench` makes it: numbered payloads, each checked where it arrives.
//!
//! A run is a warm-up and then the timed spell. Each ends with a tally, a payload that carries the
//! count so far, which the server sends back.

use std::hint::spin_loop;

use hdrhistogram::Histogram;

use crate::clock::Clock;
use crate::link::{POLL_LIMIT, Receiver, Sender};
use crate::payload::Pattern;

const TALLY: u64 = 1 << 63;
const SPELLS: usize = 2;

/// One end of a connection.
pub struct End<S, R, P> {
    sender: S,
    receiver: R,
    /// A function, so that the floor can have its size known when it is compiled.
    pattern: P,
    /// `pause` instructions after a poll that found nothing, or a stream's that caught up.
    pauses: u32,
    sent: u64,
}

#[inline(always)]
fn pause(times: u32) {
    (0..times).for_each(|_| spin_loop());
}

#[inline(always)]
fn try_send(sender: &mut impl Sender, pattern: Pattern, sequence: u64) -> bool {
    sender.try_send(
        pattern.size,
        #[inline(always)]
        |bytes| pattern.fill(bytes, sequence),
    )
}

#[inline(always)]
fn send(sender: &mut impl Sender, pattern: Pattern, sequence: u64) {
    while !try_send(sender, pattern, sequence) {
        spin_loop();
    }
}

#[inline(always)]
fn check(pattern: Pattern, bytes: &[u8], sequence: u64) {
    assert!(pattern.holds(bytes, sequence), "a payload was wrong or missing");
}

#[cold]
fn answer_tally(sender: &mut impl Sender, pattern: Pattern, bytes: &[u8], received: u64) {
    check(pattern, bytes, TALLY | received);
    send(sender, pattern, TALLY | received);
    sender.flush();
}

impl<S: Sender, R: Receiver, P: Fn() -> Pattern + Copy> End<S, R, P> {
    pub fn new((sender, receiver): (S, R), pattern: P, pauses: u32) -> Self {
        Self { sender, receiver, pattern, pauses, sent: 0 }
    }

    /// Serves one run, answering every message or only the tallies.
    pub fn serve<const ANSWERS: bool>(&mut self) {
        let (sender, pattern) = (&mut self.sender, self.pattern);
        let (mut received, mut tallies) = (0, 0);
        while tallies < SPELLS {
            let found = self.receiver.poll(
                #[inline(always)]
                |bytes| {
                    if pattern().holds(bytes, received + 1) {
                        received += 1;
                        if ANSWERS {
                            send(sender, pattern(), received);
                        }
                    } else {
                        answer_tally(sender, pattern(), bytes, received);
                        tallies += 1;
                    }
                },
            );
            if found < if ANSWERS { 1 } else { POLL_LIMIT } {
                pause(self.pauses);
            }
        }
    }

    /// Makes `count` round trips, one at a time.
    pub fn round_trips(&mut self, count: u64) {
        let (sender, pattern) = (&mut self.sender, self.pattern);
        let (mut awaited, last) = (self.sent + 1, self.sent + count);
        send(sender, pattern(), awaited);
        while awaited <= last {
            let found = self.receiver.poll(
                #[inline(always)]
                |bytes| {
                    check(pattern(), bytes, awaited);
                    awaited += 1;
                    if awaited <= last {
                        send(sender, pattern(), awaited);
                    }
                },
            );
            if found == 0 {
                pause(self.pauses);
            }
        }
        self.sent = last;
    }

    /// Sends `count` messages one way.
    pub fn stream(&mut self, count: u64) {
        for sequence in self.sent + 1..self.sent + count + 1 {
            send(&mut self.sender, (self.pattern)(), sequence);
        }
        self.sent += count;
    }

    /// Sends `count` messages on a schedule, whether or not the earlier ones have been answered,
    /// and times each round trip from when it should have begun.
    pub fn paced(&mut self, count: u64, rate: u64, clock: &Clock, times: &mut Histogram<u64>) {
        let (pattern, first, start) = (self.pattern, self.sent + 1, clock.now());
        let interval = 1e9 / rate as f64;
        let due = |index: u64| start + (index as f64 * interval) as u64;
        let (mut sent, mut answered) = (0, 0);
        while answered < count {
            if sent < count
                && sent - answered < self.sender.window()
                && clock.now() >= due(sent)
                && try_send(&mut self.sender, pattern(), first + sent)
            {
                sent += 1;
            }
            // With nothing on its way, only the clock is worth watching.
            if answered < sent {
                let found = self.receiver.poll(|bytes| {
                    check(pattern(), bytes, first + answered);
                    times.saturating_record(clock.now().saturating_sub(due(answered)));
                    answered += 1;
                });
                if found == 0 {
                    pause(self.pauses);
                }
            }
        }
        self.sent += count;
    }

    /// Ends a spell, once the server has checked all that was sent.
    pub fn tally(&mut self) {
        let (pattern, tally) = ((self.pattern)(), TALLY | self.sent);
        send(&mut self.sender, pattern, tally);
        self.sender.flush();
        while self.receiver.poll(|bytes| check(pattern, bytes, tally)) == 0 {
            spin_loop();
        }
    }
}
