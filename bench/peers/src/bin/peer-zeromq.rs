//! One side of a ZeroMQ connection over loopback, through the system's `libzmq`.
//!
//! It calls the C API, since the `zmq` crate cannot lend a large buffer and have it back.
//! Invariant: a [`Socket`] is open, and its context is never ended.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Mutex;
use std::{io, slice};

use anyhow::{Result, ensure};
use clap::Parser;
use sidelane_peers::link::{POLL_LIMIT, Receiver, Sender};
use sidelane_peers::peer::{Options, pin};
use sidelane_peers::socket::{announce, look_up};

const PAIR: c_int = 0;
const PULL: c_int = 7;
const PUSH: c_int = 8;
const SNDBUF: c_int = 11;
const RCVBUF: c_int = 12;
const SNDHWM: c_int = 23;
const RCVHWM: c_int = 24;
const LAST_ENDPOINT: c_int = 32;
const DONTWAIT: c_int = 1;
/// From this length a message is lent, and not copied.
const LENT: usize = 4 << 10;

#[repr(C, align(8))]
struct Message([u8; 64]);

type Release = extern "C" fn(data: *mut c_void, hint: *mut c_void);

#[link(name = "zmq")]
unsafe extern "C" {
    safe fn zmq_version(major: &mut c_int, minor: &mut c_int, patch: &mut c_int);
    safe fn zmq_ctx_new() -> *mut c_void;
    fn zmq_socket(context: *mut c_void, kind: c_int) -> *mut c_void;
    fn zmq_setsockopt(socket: *mut c_void, option: c_int, value: &c_int, len: usize) -> c_int;
    fn zmq_getsockopt(socket: *mut c_void, option: c_int, value: *mut u8, len: &mut usize)
    -> c_int;
    fn zmq_bind(socket: *mut c_void, address: *const c_char) -> c_int;
    fn zmq_connect(socket: *mut c_void, address: *const c_char) -> c_int;
    fn zmq_send(socket: *mut c_void, bytes: *const u8, len: usize, flags: c_int) -> c_int;
    safe fn zmq_msg_init(message: &mut Message) -> c_int;
    fn zmq_msg_init_data(
        message: &mut Message,
        data: *mut u8,
        len: usize,
        release: Release,
        hint: *mut c_void,
    ) -> c_int;
    fn zmq_msg_send(message: &mut Message, socket: *mut c_void, flags: c_int) -> c_int;
    fn zmq_msg_recv(message: &mut Message, socket: *mut c_void, flags: c_int) -> c_int;
    fn zmq_msg_data(message: &mut Message) -> *const u8;
}

#[derive(Parser)]
struct ZeroMq {
    #[command(flatten)]
    peer: Options,
    /// Leave its I/O thread unpinned
    #[arg(long)]
    roam: bool,
    /// The high-water marks, in messages
    #[arg(long, default_value_t = 1000)]
    queue: c_int,
    /// The bytes of each of the kernel's two buffers, or -1 to have it size them
    #[arg(long, default_value_t = -1)]
    buffers: c_int,
}

#[derive(Clone, Copy)]
struct Socket(*mut c_void);

impl ZeroMq {
    fn open(&self, context: *mut c_void, kind: c_int, name: &str) -> Result<Socket> {
        let (queue, buffers) = (self.queue, self.buffers);
        let options = [(SNDHWM, queue), (RCVHWM, queue), (SNDBUF, buffers), (RCVBUF, buffers)];
        let check = |status| {
            ensure!(status == 0, "cannot set up a socket: {}", io::Error::last_os_error());
            Ok(())
        };
        // SAFETY: the library refuses a null context or socket, and each length is that of its value.
        unsafe {
            let socket = zmq_socket(context, kind);
            for (option, value) in options {
                check(zmq_setsockopt(socket, option, &value, size_of::<c_int>()))?;
            }
            if self.peer.server {
                let mut address = [0; 64];
                check(zmq_bind(socket, c"tcp://127.0.0.1:*".as_ptr()))?;
                let room = &mut address.len();
                check(zmq_getsockopt(socket, LAST_ENDPOINT, address.as_mut_ptr(), room))?;
                announce(&self.peer, name, CStr::from_bytes_until_nul(&address)?.to_str()?)?;
            } else {
                check(zmq_connect(socket, CString::new(look_up(&self.peer, name)?)?.as_ptr()))?;
            }
            Ok(Socket(socket))
        }
    }
}

/// The large buffers that are not on loan.
static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

extern "C" fn take_back(_data: *mut c_void, hint: *mut c_void) {
    // SAFETY: the hint is the box that was lent with the message, and this is called once for it.
    SPARE.lock().expect("nothing panics").push(*unsafe { Box::from_raw(hint.cast()) });
}

struct Writer(Socket, Vec<u8>);

impl Sender for Writer {
    #[inline]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let sent = if size < LENT {
            fill(&mut self.1[..size]);
            // SAFETY: the socket is open, and so many bytes were just written.
            unsafe { zmq_send(self.0.0, self.1.as_ptr(), size, 0) }
        } else {
            let spare = SPARE.lock().expect("nothing panics").pop();
            let mut buffer = Box::new(spare.unwrap_or_else(|| vec![1; size]));
            fill(&mut buffer[..size]);
            let (message, data) = (&mut Message([0; _]), buffer.as_mut_ptr());
            // SAFETY: the buffer has `size` bytes, and is the library's until it calls `take_back`.
            unsafe {
                zmq_msg_init_data(message, data, size, take_back, Box::into_raw(buffer).cast());
                zmq_msg_send(message, self.0.0, 0)
            }
        };
        assert!(sent >= 0, "cannot send: {}", io::Error::last_os_error());
        true
    }
}

struct Reader {
    socket: Socket,
    message: Box<Message>,
    sleeps: bool,
    most: usize,
}

impl Receiver for Reader {
    #[inline]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        for count in 0..self.most {
            let flags = if self.sleeps && count == 0 { 0 } else { DONTWAIT };
            // SAFETY: the socket is open and the message initialised. It holds as many bytes as the
            // call says, until the next.
            unsafe {
                let Ok(len) = zmq_msg_recv(&mut self.message, self.socket.0, flags).try_into()
                else {
                    // The I/O thread may need this core.
                    (count == 0).then(std::thread::yield_now);
                    return count;
                };
                each(slice::from_raw_parts(zmq_msg_data(&mut self.message), len));
            }
        }
        self.most
    }
}

fn main() -> Result<()> {
    let side = ZeroMq::parse();
    let (peer, context) = (&side.peer, zmq_ctx_new());
    // The I/O thread starts with the first socket, on the cores that its maker has.
    if !side.roam {
        pin(peer.core)?;
    }
    let open = |kind, name| side.open(context, kind, name);
    let (sender, socket) = match (peer.stream, peer.server) {
        (false, _) => open(PAIR, "pair").map(|socket| (socket, socket))?,
        (true, false) => (open(PUSH, "out")?, open(PULL, "back")?),
        (true, true) => (open(PUSH, "back")?, open(PULL, "out")?),
    };
    pin(peer.core)?;
    let mut message = Box::new(Message([0; _]));
    zmq_msg_init(&mut message);
    let most = if peer.stream { POLL_LIMIT } else { 1 };
    let reader = Reader { socket, message, sleeps: peer.sleep, most };
    let [mut major, mut minor, mut patch] = [0; 3];
    zmq_version(&mut major, &mut minor, &mut patch);
    peer.run((Writer(sender, vec![1; LENT]), reader), &format!("libzmq {major}.{minor}.{patch}"))
}
