//! One side of an OMQ connection over loopback, in each of the three ways that it can be driven.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use omq_tokio::options::WorkloadProfile;
use omq_tokio::{
    Context, Message, PayloadPool, Socket, SocketType, TrySendError, blocking, exclusive,
};
use sidelane_peers::link::{POLL_LIMIT, Receiver, Sender};
use sidelane_peers::peer::{CONNECT_TIMEOUT, Options, pin};
use sidelane_peers::socket::{announce, look_up};
use tokio::runtime::Runtime;
use tokio::task::yield_now;

const ABOUT: &str = concat!("omq-tokio ", env!("OMQ_TOKIO_VERSION"));
const ANY_PORT: &str = "tcp://127.0.0.1:0";
/// A message up to this long is copied into the `Message` itself. A longer one is written in a pool.
const SHORT: usize = 48;
/// Enough turns of the runtime for the socket's task to write out a message.
const TURNS_TO_FLUSH: usize = 16;

#[derive(Parser)]
struct Omq {
    #[command(flatten)]
    peer: Options,
    /// Let OMQ run its own I/O thread
    #[arg(long)]
    io_thread: bool,
    /// Leave that thread unpinned
    #[arg(long, requires = "io_thread")]
    roam: bool,
    /// Use the socket that has no task behind it, but does its I/O in each call
    #[arg(long, conflicts_with_all = ["io_thread", "stream"])]
    exclusive: bool,
    /// The high-water marks, in messages
    #[arg(long, default_value_t = 1000)]
    queue: u32,
    /// The bytes of each of the kernel's two buffers [default: it sizes them itself]
    #[arg(long)]
    buffers: Option<usize>,
}

/// A socket, with the means of waiting on it.
trait Driven {
    fn send(&self, message: Message);
    fn flush(&self) {}
    /// Waits for at least one.
    fn receive(&self, messages: &mut Vec<Message>);
}

impl Driven for blocking::Socket {
    fn send(&self, message: Message) {
        self.send(message).expect("it can send");
    }

    fn receive(&self, messages: &mut Vec<Message>) {
        self.recv_many_into(POLL_LIMIT, messages).expect("it can receive");
    }
}

impl Driven for (&Runtime, Socket) {
    fn send(&self, message: Message) {
        match self.1.try_send(message) {
            Err(TrySendError::Full(message)) => {
                self.0.block_on(self.1.send(message)).expect("it can send")
            }
            outcome => outcome.expect("it can send"),
        }
    }

    fn flush(&self) {
        (0..TURNS_TO_FLUSH).for_each(|_| self.0.block_on(yield_now()));
    }

    fn receive(&self, messages: &mut Vec<Message>) {
        self.0.block_on(self.1.recv_many_into(POLL_LIMIT, messages)).expect("it can receive");
    }
}

impl Driven for (&Runtime, RefCell<exclusive::Socket>) {
    fn send(&self, message: Message) {
        self.0.block_on(self.1.borrow_mut().send(&message)).expect("it can send");
    }

    fn receive(&self, messages: &mut Vec<Message>) {
        messages.push(self.0.block_on(self.1.borrow_mut().recv()).expect("it can receive"));
    }
}

struct Writer<'a, S>(&'a S, PayloadPool);
struct Reader<'a, S>(&'a S, Vec<Message>);

impl<S: Driven> Sender for Writer<'_, S> {
    #[inline]
    fn try_send(&mut self, size: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.0.send(match [0; SHORT].get_mut(..size) {
            Some(bytes) => {
                fill(bytes);
                Message::from_slice(bytes)
            }
            None => self.1.message(size, fill).expect("there is memory"),
        });
        true
    }

    fn flush(&mut self) {
        self.0.flush();
    }
}

impl<S: Driven> Receiver for Reader<'_, S> {
    #[inline]
    fn poll(&mut self, mut each: impl FnMut(&[u8])) -> usize {
        self.0.receive(&mut self.1);
        self.1.iter().for_each(|message| each(message.part_slice(0).expect("it has a part")));
        self.1.drain(..).len()
    }
}

impl Omq {
    /// Room for all that a queue and the connection behind it can hold.
    fn pool(&self) -> Result<PayloadPool> {
        let slots = if self.peer.size > SHORT { 2 * self.queue as usize + 8 } else { 1 };
        Ok(PayloadPool::new([(self.peer.size, slots)])?)
    }

    fn options(&self) -> Result<omq_tokio::Options> {
        let mut options = omq_tokio::Options::default().send_hwm(self.queue).recv_hwm(self.queue);
        (options.send_buffer_size, options.recv_buffer_size) = (self.buffers, self.buffers);
        options.recv_payload_pool = Some(self.pool()?).filter(|_| self.peer.size > SHORT);
        options.recv_spin = if self.peer.sleep { Duration::ZERO } else { Duration::MAX };
        Ok(match self.peer.stream {
            true => options.recv_batching(true),
            false => options.workload_profile(WorkloadProfile::Latency),
        })
    }

    /// Round trips share one connection. A stream has the kinds that OMQ is quickest with, one each way.
    fn run<S: Driven>(&self, open: impl Fn(SocketType, &str) -> Result<S>) -> Result<()> {
        let run = |sender, receiver| {
            self.peer.run((Writer(sender, self.pool()?), Reader(receiver, Vec::new())), ABOUT)
        };
        match (self.peer.stream, self.peer.server) {
            (false, _) => {
                let socket = open(SocketType::Pair, "pair")?;
                run(&socket, &socket)
            }
            (true, false) => run(&open(SocketType::Push, "out")?, &open(SocketType::Pull, "back")?),
            (true, true) => {
                let receiver = open(SocketType::Pull, "out")?;
                run(&open(SocketType::Push, "back")?, &receiver)
            }
        }
    }

    async fn meet(&self, socket: &Socket, name: &str) -> Result<()> {
        match self.peer.server {
            true => announce(&self.peer, name, &socket.bind(ANY_PORT).await?.to_string())?,
            false => socket.connect(look_up(&self.peer, name)?.as_str()).await?,
        }
        socket.wait_connected(1, CONNECT_TIMEOUT).await?;
        Ok(())
    }

    async fn meet_exclusively(&self) -> Result<exclusive::Socket> {
        let (kind, options) = (SocketType::Pair, exclusive::Options::default());
        if !self.peer.server {
            let address = look_up(&self.peer, "pair")?;
            return Ok(exclusive::Socket::connect(kind, address.as_str(), options).await?);
        }
        let (mut socket, address) = exclusive::Socket::bind(kind, ANY_PORT, options).await?;
        announce(&self.peer, "pair", &address.to_string())?;
        socket.reconnect_now().await?;
        Ok(socket)
    }
}

fn main() -> Result<()> {
    let omq = Omq::parse();
    let roaming = omq.roam.then(Context::new);
    pin(omq.peer.core)?;
    let runtime = &tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if omq.io_thread {
        let context = roaming.unwrap_or_else(Context::new);
        return omq.run(|kind, name| {
            let socket = context.blocking_socket(kind, omq.options()?);
            runtime.block_on(omq.meet(socket.as_ref(), name)).map(|()| socket)
        });
    }
    if !omq.peer.sleep {
        // While a task is ready, the runtime asks epoll without sleeping.
        runtime.spawn(async {
            loop {
                yield_now().await;
            }
        });
    }
    let _inside = runtime.enter();
    if omq.exclusive {
        return omq
            .run(|_, _| Ok((runtime, RefCell::new(runtime.block_on(omq.meet_exclusively())?))));
    }
    omq.run(|kind, name| {
        let socket = Socket::new(kind, omq.options()?);
        runtime.block_on(omq.meet(&socket, name)).map(|()| (runtime, socket))
    })
}
