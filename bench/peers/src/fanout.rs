//! One publisher, and its subscribers, which share one core and so one thread.
//!
//! The figure is the publisher's time for each message: all that it must do for the library, and copying
//! the message in. Making the message, and waiting for the subscribers, are left out.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::clock::Clock;
use crate::link::Receiver;
use crate::payload::Pattern;
use crate::peer::Options;

/// Long enough for all of them to take a message.
const PAUSE_NS: u64 = 20_000;
/// The number of the message that ends a run.
pub const LAST: u64 = u64::MAX;

/// Is given a message and its number, and says whether it took that.
pub trait Publish: FnMut(&[u8], u64) -> bool {}

impl<F: FnMut(&[u8], u64) -> bool> Publish for F {}

impl Options {
    pub fn pattern(&self) -> Pattern {
        Pattern::new(self.size, self.verify)
    }

    /// Every subscriber checks every message.
    pub fn run_subscribers(&self, receivers: Vec<impl Receiver>, about: &str) -> Result<()> {
        let (pattern, mut ended) = (self.pattern(), 0);
        let mut subscribers = Vec::from_iter(receivers.into_iter().map(|receiver| (receiver, 1)));
        self.on_cue(about, || {
            while ended < subscribers.len() {
                for (receiver, next) in &mut subscribers {
                    receiver.poll(|message| {
                        if pattern.holds(message, *next) {
                            *next += 1;
                        } else {
                            assert!(pattern.holds(message, LAST), "a payload was wrong");
                            ended += 1;
                        }
                    });
                }
            }
            Ok(Value::Null)
        })
    }

    pub fn run_publisher(&self, mut publish: impl Publish, about: &str) -> Result<()> {
        let (mut message, mut next) = (vec![0; self.size], 1);
        self.on_cue(about, || {
            self.publish_for_a_spell(&mut publish, &mut message, &mut next)?;
            let mean = self.publish_for_a_spell(&mut publish, &mut message, &mut next)?;
            self.pattern().fill(&mut message, LAST);
            while !publish(&message, LAST) {}
            Ok(json!({ "messages_per_s": 1e9 / mean, "round_trip_ns": { "mean": mean } }))
        })
    }

    /// Gives the mean cost, in which refused attempts count too.
    fn publish_for_a_spell(
        &self,
        publish: &mut impl Publish,
        message: &mut [u8],
        next: &mut u64,
    ) -> Result<f64> {
        let (clock, pattern, first, mut spent) = (Clock::new(), self.pattern(), *next, 0);
        let end = Instant::now() + Duration::from_millis(self.milliseconds);
        while Instant::now() < end {
            pattern.fill(message, *next);
            let resumes_at = clock.now() + PAUSE_NS;
            while clock.now() < resumes_at {}
            let began = clock.now();
            *next += u64::from(publish(message, *next));
            spent += clock.now() - began;
        }
        ensure!(*next > first, "nothing was published");
        Ok(spent as f64 / (*next - first) as f64)
    }
}
