//! The two directions of a contestant's connection. They are apart so that an answer can leave
//! while its question is still held. A broken link panics, which ends its process and the round.

/// A stream's reader takes at most this many messages in one poll.
pub const POLL_LIMIT: usize = 256;

pub trait Sender {
    /// Sends `size` bytes that `fill` writes, or says that there is no room.
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Lets go of messages that were held back.
    fn flush(&mut self) {}

    /// How many messages may be unanswered, for a link with no flow control of its own.
    fn window(&self) -> u64 {
        u64::MAX
    }
}

pub trait Receiver {
    /// Hands over whole messages that have arrived, and says how many.
    fn poll(&mut self, each: impl FnMut(&[u8])) -> usize;
}
