//! How large a connection's queues and buffers are.

use super::packet::{self, DEEP_BUFFER, DEEP_RECEIVES};
use super::queue_pair::SIGNAL_EVERY;
use crate::config::Settings;
use crate::wire::hello::HelloPacket;

/// Slots that operations leave free, so that credit can always be returned.
pub(super) const CONTROL_SLOTS: usize = 4;
/// Requests that a transfer can post together, whatever else its queue keeps room for.
const LEAST_CHAIN: usize = 16;
/// By then a completion costs each packet under three instructions.
const LONGEST_SIGNAL_PERIOD: usize = 64;
/// So many of an endpoint's connections on a card get the configured sizes. With the rest lean, a
/// thousand fit in the completion queue, and in 64 MiB.
const ROOMY_CONNECTIONS: usize = 32;
const LEAN_CREDITS: usize = 3;
/// Fills the 256 bytes that mlx5 can take with the doorbell itself.
const ROOMY_INLINE: u32 = 220;
/// Every send-queue slot grows with the inline size, so this halves the queue's memory. A 32-byte message still fits.
const LEAN_INLINE: u32 = 48;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) small_message: usize,
    /// The packets with frames that can be on their way to the connection's own buffers.
    pub(super) credits: usize,
    pub(super) operations: usize,
    /// Whether it offers to use deep windows.
    pub(super) adapts: bool,
    is_lean: bool,
}

impl Sizes {
    /// Only defaults adapt. `connections` are those that the endpoint has on the card already.
    pub(super) fn new(settings: &Settings, connections: usize) -> Self {
        let Settings { small_message, credits, operations, .. } = *settings;
        let is_default = credits == Settings::DEFAULT_CREDITS;
        let is_lean = is_default
            && operations == Settings::DEFAULT_OPERATIONS
            && connections >= ROOMY_CONNECTIONS;
        Self {
            small_message,
            credits: if is_lean { LEAN_CREDITS } else { credits },
            operations,
            adapts: is_default && 2 * packet::buffer_len(small_message) <= DEEP_BUFFER,
            is_lean,
        }
    }

    /// A server knows its client's hello before it makes anything.
    pub(super) fn agree_with(&mut self, client: &HelloPacket) {
        self.small_message = self.small_message.min(client.small_message);
        self.credits = self.credits.min(client.depth.into());
        self.adapts &= client.adapts;
    }

    pub(super) fn buffer_len(self) -> usize {
        packet::buffer_len(self.small_message)
    }

    /// One for each credit, and as many for packets that only return credit.
    pub(super) fn receive_buffers(self) -> usize {
        2 * self.credits
    }

    /// One buffer for each credit, plus one that collects frames while credit is out. A lean connection
    /// owns just one, which ensures progress, and otherwise uses shared buffers.
    pub(super) fn send_buffers(self) -> usize {
        if self.is_lean { 1 } else { self.credits + 1 }
    }

    pub(super) fn send_slots(self) -> usize {
        let work = if self.is_lean { LEAST_CHAIN } else { self.operations + SIGNAL_EVERY };
        self.credits + work + CONTROL_SLOTS
    }

    /// Until a connection has a peer's window to work on, its operations' slots can hold unsignalled packets.
    pub(super) fn signal_period_without_operations(self) -> usize {
        if self.is_lean {
            SIGNAL_EVERY
        } else {
            (self.operations + SIGNAL_EVERY).min(LONGEST_SIGNAL_PERIOD)
        }
    }

    /// Both sizes of receive are posted while a window changes.
    pub(super) fn receive_slots(self) -> usize {
        self.receive_buffers() + if self.adapts { DEEP_RECEIVES } else { 0 }
    }

    pub(super) fn inline(self) -> u32 {
        if self.is_lean { LEAN_INLINE } else { ROOMY_INLINE }
    }
}
