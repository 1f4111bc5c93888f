//! A handle that calls on the members, answers their calls, and follows their topics now and then.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use sidelane::handle::{Blocking, Connection, Handle, Update};
use sidelane::{CallError, Cause, ConnectOptions, Error, Hello, Lag};

use super::{SETTINGS, TOPIC, check_response, message, report};
use crate::harness::*;

pub struct Visitor {
    handle: Handle,
    is_resting: Arc<AtomicBool>,
    visits: Vec<JoinHandle<()>>,
}

impl Visitor {
    pub fn new() -> Self {
        let handle = Handle::spawn(&config(&format!("{SETTINGS} workers.pinning=off"))).unwrap();
        Self { handle, is_resting: Arc::default(), visits: Vec::new() }
    }

    /// Goes back to the address after each loss, until it is told to rest.
    pub fn visit(&mut self, address: String) {
        self.is_resting.store(false, SeqCst);
        let (handle, is_resting) = (self.handle.clone(), self.is_resting.clone());
        let options =
            ConnectOptions::new().hello(Hello::new().data(&[0; 8])).wait_for_listener(DEADLINE);
        self.visits.push(std::thread::spawn(move || {
            while !is_resting.load(SeqCst) {
                match handle
                    .connect_with(&address, &options)
                    .wait(DEADLINE)
                    .and_then(|conn| stay(&conn, &is_resting))
                {
                    Ok(())
                    | Err(Error::Disconnected(_) | Error::Closed | Error::Unsubscribed(_)) => {}
                    Err(error) => report(format!("hang {error}")),
                }
            }
        }));
    }

    pub fn rest(&self) {
        self.is_resting.store(true, SeqCst);
    }

    pub fn is_tidy(&mut self) -> bool {
        self.visits
            .extract_if(.., |visit| visit.is_finished())
            .for_each(|visit| visit.join().unwrap());
        self.visits.is_empty() && self.handle.stats().snapshot().workers[0].pool_used_bytes == 0
    }
}

/// `None` if nothing is there now.
fn at_once<T>(
    future: impl Future<Output = sidelane::Result<Option<T>>>,
) -> sidelane::Result<Option<T>> {
    future
        .wait(Duration::ZERO)
        .or_else(|error| if error == Error::TimedOut { Ok(None) } else { Err(error) })
}

fn stay(conn: &Connection, is_resting: &AtomicBool) -> sidelane::Result<()> {
    let subscription = conn.subscribe(TOPIC, Lag::Skip).wait(DEADLINE)?;
    let mut next = None;
    for salt in (1..).take_while(|_| !is_resting.load(SeqCst)) {
        match conn.call(0, &message(salt, 0), DEADLINE / 2).wait(DEADLINE) {
            Err(Error::Call(error))
                if matches!(*error, CallError::NeverSent(Cause::Closed(_) | Cause::Refused(_))) =>
            {
                break;
            }
            Err(Error::Call(error)) => check_response(salt, Err(*error)),
            outcome => check_response(salt, Ok(outcome?)),
        }
        while let Some(call) = at_once(conn.next_call())? {
            call.respond(&call).wait(DEADLINE)?;
        }
        // For long stretches it is not read.
        while salt % 200 < 100
            && let Some(update) = at_once(subscription.recv())?
        {
            let sequences = match update {
                Update::Message { sequence, message: body, .. }
                    if *body == message(0, sequence) =>
                {
                    sequence..sequence + 1
                }
                Update::Missed(sequences) => sequences,
                _ => {
                    report("corrupt");
                    return Ok(());
                }
            };
            report(if next.replace(sequences.end).is_none_or(|next| next == sequences.start) {
                "update"
            } else {
                "misordered"
            });
        }
    }
    conn.close().wait(DEADLINE)
}
