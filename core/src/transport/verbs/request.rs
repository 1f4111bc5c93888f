//! Work requests for a send queue. Each is zeroed once, and then only changed where a post differs.
#![allow(unsafe_code)]

use std::{mem, ptr};

use super::sys::{self, ibv_wr_opcode as opcode};

/// Registered memory, here or at the peer, as a card names it.
#[derive(Clone, Copy, Default)]
pub(super) struct KeyedAddress {
    pub(super) address: u64,
    pub(super) key: u32,
}

impl KeyedAddress {
    /// A peer's address may be anything, so this wraps.
    #[inline(always)]
    pub(super) fn plus(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }

    #[inline(always)]
    pub(super) fn entry(self, len: usize) -> sys::ibv_sge {
        sys::ibv_sge { addr: self.address, length: len as u32, lkey: self.key }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Send,
    Read(KeyedAddress),
    Write(KeyedAddress),
    /// The peer's next receive gets the word.
    WriteWithWord(KeyedAddress, u32),
    CompareSwap {
        at: KeyedAddress,
        expected: u64,
        new: u64,
    },
    FetchAdd(KeyedAddress, u64),
}

impl Verb {
    #[inline(always)]
    pub(super) fn carries_data(self) -> bool {
        matches!(self, Self::Send | Self::Write(_) | Self::WriteWithWord(..))
    }
}

pub(super) struct Request {
    pub(super) raw: sys::ibv_send_wr,
    pub(super) entry: sys::ibv_sge,
}

impl Request {
    /// A SEND.
    pub(super) fn new() -> Self {
        // SAFETY: zero is valid for C structs of integers and pointers.
        let mut request: Self = unsafe { mem::zeroed() };
        // Even for no bytes: some Broadcom cards take a request with no entry for a malformed one.
        request.raw.num_sge = 1;
        request.set_verb(Verb::Send);
        request
    }

    #[inline(always)]
    pub(super) fn set_verb(&mut self, verb: Verb) {
        let request = &mut self.raw;
        let rdma = |at: KeyedAddress| sys::rdma_t { remote_addr: at.address, rkey: at.key };
        let atomic = |at: KeyedAddress, compare_add, swap| sys::atomic_t {
            remote_addr: at.address,
            rkey: at.key,
            compare_add,
            swap,
        };
        match verb {
            Verb::Send => request.opcode = opcode::IBV_WR_SEND,
            Verb::Read(at) => {
                (request.opcode, request.wr.rdma) = (opcode::IBV_WR_RDMA_READ, rdma(at))
            }
            Verb::Write(at) => {
                (request.opcode, request.wr.rdma) = (opcode::IBV_WR_RDMA_WRITE, rdma(at))
            }
            Verb::WriteWithWord(at, word) => {
                (request.opcode, request.wr.rdma) = (opcode::IBV_WR_RDMA_WRITE_WITH_IMM, rdma(at));
                request.imm_data_invalidated_rkey_union.imm_data = word.to_be();
            }
            Verb::CompareSwap { at, expected, new } => {
                request.opcode = opcode::IBV_WR_ATOMIC_CMP_AND_SWP;
                request.wr.atomic = atomic(at, expected, new);
            }
            Verb::FetchAdd(at, add) => {
                request.opcode = opcode::IBV_WR_ATOMIC_FETCH_AND_ADD;
                request.wr.atomic = atomic(at, add, 0);
            }
        }
    }

    /// Points it at its entry and at the next request. The result is valid until it is next touched.
    #[inline(always)]
    pub(super) fn link(&mut self, next: *mut sys::ibv_send_wr) -> *mut sys::ibv_send_wr {
        (self.raw.sg_list, self.raw.next) = (&raw mut self.entry, next);
        &raw mut self.raw
    }

    /// The same for an inline request, whose bytes need no key. Its link to the next stays as it is.
    #[inline(always)]
    pub(super) fn with_bytes(&mut self, bytes: &[u8]) -> *mut sys::ibv_send_wr {
        self.entry.addr = bytes.as_ptr().expose_provenance() as u64;
        self.entry.length = bytes.len() as u32;
        self.link(self.raw.next)
    }

    /// Links them in order, and gives the first.
    #[inline(always)]
    pub(super) fn chain(requests: &mut [Self]) -> *mut sys::ibv_send_wr {
        requests.iter_mut().rfold(ptr::null_mut(), |next, request| request.link(next))
    }
}
