//! `sidelane-instructions PATH ADDRESS MESSAGES`: runs one of the main paths, for `scripts/instructions`.
//!
//! One thread drives both endpoints in turn, so every poll finds its work and no count depends on
//! timing. Callgrind counts only what runs inside [`counted`].

use std::hint::black_box;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidelane::typed::{Dispatch, Method};
use sidelane::{Config, ConnId, Endpoint, Event, Lag, TopicOptions, Transport};

const SMALL: &[u8] = &[7; 32];
const LARGE: usize = 64 << 10;
/// The messages that a stream sends between two polls. So many, that the pause which a reader
/// makes when it has caught up is lost among them.
const SHM_BURST: usize = 4096;
/// Few enough for the credits.
const RDMA_BURST: usize = 64;
/// Enough for Soft-RoCE in the guest to deliver what was posted.
const RDMA_DELIVERY: Duration = Duration::from_millis(2);

#[inline(never)]
fn counted<T>(work: impl FnOnce() -> T) -> T {
    black_box(work())
}

struct Pair {
    client: Endpoint,
    server: Endpoint,
    conn: ConnId,
    is_rdma: bool,
}

impl Pair {
    fn connect(address: &str) -> sidelane::Result<Self> {
        let config: Config = "pool = { size = '8MiB', numa = 'off' }
            timeouts = { connect = '60s', accept = '60s' }"
            .parse()?;
        let (mut client, mut server) = (Endpoint::new(&config)?, Endpoint::new(&config)?);
        let address = server.listen(address)?.address().clone();
        let conn = client.connect(&address)?;
        let mut pair =
            Self { client, server, conn, is_rdma: address.transport() == Transport::Rdma };
        pair.await_events(2, |event| matches!(event, Event::Connected { .. }));
        Ok(pair)
    }

    /// Polls both sides, uncounted, until they have had so many of the wanted events.
    fn await_events(&mut self, mut missing: usize, is_wanted: fn(&Event<'_>) -> bool) {
        while missing > 0 {
            for side in [&mut self.client, &mut self.server] {
                side.poll(|side, event| match event {
                    Event::Request(request) => drop(side.accept(request)),
                    Event::Closed { reason, .. } => panic!("{reason}"),
                    other => missing -= usize::from(is_wanted(&other)),
                });
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Counts a step of the client's, and gives its result.
    fn on_client<T>(&mut self, step: impl FnOnce(&mut Endpoint) -> T) -> T {
        self.await_delivery();
        counted(|| step(&mut self.client))
    }

    /// Counts the server's polls, until `take` has said of so many events that they were messages.
    fn serve(
        &mut self,
        mut missing: usize,
        mut take: impl FnMut(&mut Endpoint, Event<'_>) -> bool,
    ) {
        while missing > 0 {
            self.await_delivery();
            counted(|| self.server.poll(|side, event| missing -= usize::from(take(side, event))));
        }
    }

    /// Counts the client's polls, until one has the wanted event.
    fn receive(&mut self, is_wanted: impl Fn(Event<'_>) -> bool) {
        let mut has_come = false;
        while !has_come {
            self.on_client(|client| client.poll(|_, event| has_come |= is_wanted(event)));
        }
    }

    fn await_delivery(&self) {
        if self.is_rdma {
            std::thread::sleep(RDMA_DELIVERY);
        }
    }
}

/// Runs `round` to warm up, and then as the run that is measured. Callgrind zeroes its counts in between.
fn repeat(rounds: usize, mut round: impl FnMut()) {
    (0..rounds).for_each(|_| round());
    measured(|| (0..rounds).for_each(|_| round()));
}

#[inline(never)]
fn measured(run: impl FnOnce()) {
    run();
}

fn has_length(event: Event<'_>, len: usize) -> bool {
    matches!(event, Event::Message(message) if black_box(&message[..]).len() == len)
}

/// A round trip is two lone messages.
fn message(mut pair: Pair, messages: usize) {
    let conn = pair.conn;
    repeat(messages / 2, || {
        pair.on_client(|client| client.send(conn, black_box(SMALL)).unwrap());
        pair.serve(1, |server, event| {
            matches!(event, Event::Message(message) if server.send(message.conn(), &message).is_ok())
        });
        pair.receive(|event| has_length(event, SMALL.len()));
    });
}

fn stream(mut pair: Pair, messages: usize) {
    let (conn, burst) = (pair.conn, if pair.is_rdma { RDMA_BURST } else { SHM_BURST });
    repeat(messages / burst, || {
        pair.on_client(|client| {
            (0..burst).for_each(|_| client.send(conn, black_box(SMALL)).unwrap());
            client.poll(|_, _| {});
        });
        pair.serve(burst, |_, event| has_length(event, SMALL.len()));
    });
}

fn call(mut pair: Pair, calls: usize) {
    let (conn, timeout) = (pair.conn, Duration::from_secs(60));
    repeat(calls, || {
        pair.on_client(|client| client.call(conn, 1, black_box(SMALL), timeout, 0).unwrap());
        pair.serve(1, |server, event| {
            matches!(event, Event::Call { responder, body, .. } if server.respond(responder, &body).is_ok())
        });
        pair.receive(|event| matches!(event, Event::Response { result: Ok(_), .. }));
    });
}

/// As long as [`SMALL`], when encoded.
#[derive(Serialize, Deserialize)]
struct Order {
    id: u64,
    account: u32,
    price: f64,
    quantity: u64,
    side: Side,
}

#[derive(Serialize, Deserialize)]
enum Side {
    Buy,
    Sell,
}

/// As [`call`], with all that a typed method adds: encoding, dispatch and decoding.
fn typed(mut pair: Pair, calls: usize) {
    const ECHO: Method<Order, Order> = Method::new("echo");
    let (conn, timeout) = (pair.conn, Duration::from_secs(60));
    let order = Order { id: 1_000_000, account: 7, price: 100.5, quantity: 300, side: Side::Sell };
    repeat(calls, || {
        pair.on_client(|client| {
            client.call_typed(conn, ECHO, black_box(&order), timeout, 0).unwrap()
        });
        pair.serve(1, |server, event| {
            let Event::Call { responder, method, body, .. } = event else { return false };
            Dispatch::new(responder, method, &body)
                .on(ECHO, |order| Ok(server.respond_typed(responder, ECHO, black_box(&order))?))
                .finish(server);
            true
        });
        pair.receive(|event| {
            let Event::Response { result: Ok(response), .. } = event else { return false };
            black_box(&ECHO.decode_response(&response).unwrap());
            true
        });
    });
}

fn loan(mut pair: Pair, loans: usize) {
    let conn = pair.conn;
    repeat(loans, || {
        pair.on_client(|client| {
            let buf = client.alloc(black_box(LARGE)).unwrap();
            client.send_buf(conn, buf).unwrap();
        });
        pair.serve(1, |_, event| has_length(event, LARGE));
        pair.on_client(|client| client.poll(|_, _| {}));
    });
}

/// The client publishes, and the server is its one subscriber.
fn publish(mut pair: Pair, messages: usize) {
    let topic = pair.client.topic("counted", TopicOptions::new()).unwrap();
    let publisher = pair.server.connections().next().unwrap();
    pair.server.subscribe(publisher, "counted", Lag::Hold).unwrap();
    pair.await_events(1, |event| matches!(event, Event::Subscribed { .. }));
    repeat(messages, || {
        pair.on_client(|client| {
            client.publish(topic, black_box(SMALL)).unwrap();
            client.poll(|_, _| {});
        });
        pair.serve(1, |_, event| matches!(event, Event::Published { .. }));
    });
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, address, messages] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: sidelane-instructions PATH ADDRESS MESSAGES".into());
    };
    let run = match path.as_str() {
        "message" => message,
        "stream" => stream,
        "call" => call,
        "typed" => typed,
        "loan" => loan,
        "publish" => publish,
        _ => return Err(format!("there is no path {path:?}").into()),
    };
    run(Pair::connect(address)?, messages.parse()?);
    Ok(())
}
