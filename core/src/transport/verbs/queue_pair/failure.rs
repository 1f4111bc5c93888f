//! Why a queue pair stops, in the terms of a connection's end.

use super::QueuePair;
use crate::transport::verbs::cm::REMOVED;
use crate::transport::verbs::sys;
use crate::wire::Violation;
use crate::{CloseReason, Error};

impl QueuePair {
    #[inline(always)]
    pub(crate) fn failure(&self) -> Option<&CloseReason> {
        self.failure.as_ref()
    }

    /// Takes its free slots away, as the invariant needs. The first reason stands.
    #[cold]
    pub(crate) fn fail(&mut self, reason: CloseReason) {
        self.failure.get_or_insert(reason);
        self.limit = self.posted;
    }

    #[cold]
    #[inline(never)]
    pub(in crate::transport::verbs) fn fail_for(&mut self, violation: Violation) {
        self.fail(CloseReason::Protocol(violation));
    }

    #[cold]
    #[inline(never)]
    pub(super) fn fail_post(&mut self, code: libc::c_int) {
        let cause = sys::failure(code);
        self.fail(match cause.raw_os_error() {
            Some(libc::EIO | libc::ENODEV) => REMOVED,
            _ => Error::os("post a request to the RDMA device", cause).into(),
        });
    }
}

#[cold]
pub(super) fn explain(status: sys::ibv_wc_status::Type) -> CloseReason {
    use sys::ibv_wc_status as code;
    match status {
        code::IBV_WC_RETRY_EXC_ERR => {
            CloseReason::PeerLost("its host or the link stopped answering")
        }
        code::IBV_WC_WR_FLUSH_ERR => {
            CloseReason::PeerLost("it died, aborted or broke the connection")
        }
        code::IBV_WC_REM_ACCESS_ERR => CloseReason::Protocol(
            "the peer's card refused access; the window may have been revoked",
        ),
        code::IBV_WC_REM_INV_REQ_ERR | code::IBV_WC_REM_OP_ERR => {
            CloseReason::Protocol("the peer's card refused a request")
        }
        code::IBV_WC_RNR_RETRY_EXC_ERR => {
            CloseReason::Protocol("the peer gave credit for a receive that it had not posted")
        }
        code::IBV_WC_LOC_QP_OP_ERR => {
            CloseReason::PeerLost("the device cannot send; its link may be down")
        }
        code::IBV_WC_LOC_LEN_ERR => CloseReason::Protocol("a packet is longer than agreed"),
        _ => Error::Host(format!("the RDMA device failed a request with status {status}")).into(),
    }
}
