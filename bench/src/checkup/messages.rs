//! The steps that need no window.

use std::time::Instant;

use humantime::format_duration;
use sidelane::Error;

use super::client::{Client, Tried, Trouble, ensure};
use super::plan::Plan;
use super::protocol::{ECHO, payload};
use crate::report::units;

const HEARTBEATS: u32 = 4;
const DAMAGED: &str = "other bytes came back than were sent";

fn round_trip(client: &mut Client, size: usize) -> Tried {
    let message = payload(size, size as u64);
    client.insist(|endpoint, conn| endpoint.send(conn, &message))?;
    ensure(client.receive()? == message, DAMAGED)
}

pub(super) fn send(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    plan.at_each_size(plan.longest_message(), |size| round_trip(client, size))
}

pub(super) fn call(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    plan.at_each_size(plan.longest_message(), |size| {
        let request = payload(size, !size as u64);
        ensure(client.call(ECHO, &request)? == request, DAMAGED)
    })
}

/// Sends without polling until there is no room, twice, so that the room must all come back.
pub(super) fn burst(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    let (size, mut sent, mut received) = (plan.client.connection.small_message, 0, 0);
    for _ in 0..2 {
        let start = Instant::now();
        client.arrivals.is_writable = false;
        loop {
            match client.endpoint.send(client.conn, &payload(size, sent)) {
                Err(Error::Full) => break,
                outcome => outcome?,
            }
            sent += 1;
            ensure(start.elapsed() < client.patience, "the connection never filled")?;
        }
        while received < sent {
            let is_right = client.receive()? == payload(size, received);
            ensure(is_right, "a message came back damaged or out of order")?;
            received += 1;
        }
        client.wait(|arrivals| arrivals.is_writable.then_some(()))?;
    }
    Ok(format!("{sent} messages of {} filled the connection twice", units::size(size)))
}

pub(super) fn heartbeats(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    let lack = |why: &str| Trouble::Lacking(why.to_owned());
    let period = plan.heartbeat().ok_or_else(|| lack("this transport needs none"))?;
    // Half a period more, since heartbeats go with the endpoint's ticks.
    let time = period.saturating_mul(HEARTBEATS).saturating_add(period / 2);
    if time > client.patience {
        return Err(lack("rdma.heartbeat is too long to wait for"));
    }
    client.wait_for(time, |_| None::<()>)?;
    round_trip(client, 8)?;
    let [time, period] = [time, period].map(format_duration);
    Ok(format!("it works after idling for {time}, with one every {period}"))
}

pub(super) fn close(client: &mut Client, _: &Plan<'_>) -> Tried<String> {
    client.endpoint.close(client.conn);
    match client.ending()? {
        reason if reason.is_graceful() => Ok("both sides closed in order".to_owned()),
        reason => Err(Trouble::Closed(reason)),
    }
}
