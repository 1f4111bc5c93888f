//! Watches this process's posts and polls on their way to the real driver, and can spoil them.
//!
//! librdmacm gives every user the same contexts, whose tables of calls can be changed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};

use rdma_sys::*;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
type PostRecv = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;

static DRIVER: OnceLock<(PostSend, PollCq, PostRecv)> = OnceLock::new();
static CALLS: Mutex<Vec<Call>> = Mutex::new(Vec::new());
static RECEIVE_POSTS: AtomicUsize = AtomicUsize::new(0);

/// The next poll that takes an entry drops it and fails, as mlx5's can.
pub static SPOILS_A_POLL: AtomicBool = AtomicBool::new(false);
/// Heartbeats are posted, but never complete.
pub static SILENCES_HEARTBEATS: AtomicBool = AtomicBool::new(false);
/// WRITEs get immediate data, and so use up a receive.
pub static ADDS_WORDS: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Debug)]
pub enum Call {
    Posted(Post),
    Received,
}

#[derive(Clone, Debug)]
pub struct Post {
    pub opcode: ibv_wr_opcode::Type,
    /// The address and length of each entry.
    pub entries: Vec<(u64, u32)>,
    /// The peer's address and key, for a READ or a WRITE.
    pub remote: (u64, u32),
    /// What a SEND carries.
    pub bytes: Vec<u8>,
    pub is_inline: bool,
    /// It begins its chain.
    pub is_first: bool,
    queue_pair: usize,
}

impl Post {
    pub fn len(&self) -> u32 {
        self.entries.iter().map(|(_, len)| len).sum()
    }

    pub fn is_heartbeat(&self) -> bool {
        self.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE && self.len() == 0
    }

    /// InfiniBand's code for how long its peer waits for a receive. Its connection must be open.
    pub fn unready_wait(&self) -> u8 {
        let mask = ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER.0 as c_int;
        // SAFETY: the queue pair is still there, and the attributes are plain data.
        unsafe {
            let (mut attributes, mut initial) = std::mem::zeroed();
            assert_eq!(
                ibv_query_qp(self.queue_pair as _, &raw mut attributes, mask, &raw mut initial),
                0
            );
            attributes.min_rnr_timer
        }
    }
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller has made the requests for the real call.
    unsafe {
        let mut next = first;
        while let Some(request) = next.as_mut() {
            let entries = (0..request.num_sge as usize).map(|at| *request.sg_list.add(at));
            let post = Post {
                opcode: request.opcode,
                entries: entries.map(|entry| (entry.addr, entry.length)).collect(),
                remote: (request.wr.rdma.remote_addr, request.wr.rdma.rkey),
                bytes: match (request.opcode, *request.sg_list) {
                    (ibv_wr_opcode::IBV_WR_SEND, ibv_sge { addr, length, .. }) => {
                        std::slice::from_raw_parts(addr as *const u8, length as usize).to_vec()
                    }
                    _ => Vec::new(),
                },
                is_inline: request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0,
                is_first: next == first,
                queue_pair: qp as usize,
            };
            if post.is_heartbeat() && SILENCES_HEARTBEATS.load(SeqCst) {
                request.send_flags &= !ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            if post.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE
                && post.len() > 0
                && ADDS_WORDS.load(SeqCst)
            {
                request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            }
            CALLS.lock().unwrap().push(Call::Posted(post));
            next = request.next;
        }
        DRIVER.wait().0(qp, first, bad)
    }
}

unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    RECEIVE_POSTS.fetch_add(1, SeqCst);
    // SAFETY: the arguments are the real call's.
    unsafe { DRIVER.wait().2(qp, first, bad) }
}

unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, entries: *mut ibv_wc) -> c_int {
    // SAFETY: the arguments are the real call's, which fills as many entries as it says.
    unsafe {
        let count = DRIVER.wait().1(cq, most, entries);
        if count > 0 && SPOILS_A_POLL.swap(false, SeqCst) {
            return -1;
        }
        let taken = (0..count.max(0) as usize).map(|at| entries.add(at));
        let received = taken.filter(|entry| {
            (**entry).status == 0 && (**entry).opcode == ibv_wc_opcode::IBV_WC_RECV
        });
        CALLS.lock().unwrap().extend(received.map(|_| Call::Received));
        count
    }
}

/// Call it before the process has a connection. It says whether the device is iWARP's.
pub fn install() -> bool {
    // SAFETY: the list is never freed, so its contexts stay, and no other thread is using them.
    unsafe {
        let context = &mut **rdma_get_devices(null_mut());
        let ibv_context_ops { post_send: send, poll_cq: poll, post_recv: receive, .. } =
            context.ops;
        DRIVER.get_or_init(|| (send.unwrap(), poll.unwrap(), receive.unwrap()));
        context.ops.post_recv = Some(post_recv);
        context.ops.post_send = Some(post_send);
        context.ops.poll_cq = Some(poll_cq);
        (*context.device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP
    }
}

/// The calls that posted receives.
pub fn receive_posts() -> usize {
    RECEIVE_POSTS.load(SeqCst)
}

pub fn calls() -> Vec<Call> {
    CALLS.lock().unwrap().clone()
}

pub fn posts(opcode: ibv_wr_opcode::Type) -> Vec<Post> {
    let posts = calls()
        .into_iter()
        .filter_map(|call| if let Call::Posted(post) = call { Some(post) } else { None });
    posts.filter(|post| post.opcode == opcode).collect()
}
