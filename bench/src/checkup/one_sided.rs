//! The steps on the server's window. The server's CPU fills it and checks it, so that a read cannot
//! hide a write's mistake by making the same.

use std::time::{Duration, Instant};

use sidelane::{Error, Outcome, Piece, Rights, Window};

use super::client::{Client, Tried, Trouble, ensure};
use super::plan::Plan;
use super::protocol::{FILL, GRANT, REVOKE, WINDOW, digest, payload};

/// The bytes on each side of an operation that must stay as they were. It is odd, so that no
/// operation is aligned.
const MARGIN: usize = 61;
const MISREAD: &str = "other bytes were read than the window holds";

/// Has the server fill its window, and gives what that holds.
fn fill(client: &mut Client) -> Tried<Vec<u8>> {
    const NUMBER: u64 = 1 << 40;
    client.call(FILL, &NUMBER.to_le_bytes())?;
    Ok(payload(WINDOW, NUMBER))
}

pub(super) fn read(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    plan.check_reads()?;
    let (window, held) = (client.window()?, fill(client)?);
    plan.at_each_size(plan.longest_operation(), |size| {
        let (offset, buf) = (MARGIN + size % 1000, client.buffer(&vec![0; size])?);
        client.endpoint.read(&window, offset, buf, 0).map_err(Error::from)?;
        let is_right =
            matches!(client.done()?, Outcome::Read(buf) if *buf == held[offset..][..size]);
        ensure(is_right, MISREAD)
    })
}

pub(super) fn write(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    let (window, mut held) = (client.window()?, fill(client)?);
    plan.at_each_size(plan.longest_operation(), |size| {
        let bytes = payload(size, size as u64);
        client.write(&window, MARGIN, &bytes)?;
        held[MARGIN..][..size].copy_from_slice(&bytes);
        client.expect_window(&held[..size + 2 * MARGIN])
    })
}

pub(super) fn notify(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    let (window, mut held) = (client.window()?, fill(client)?);
    plan.at_each_size(plan.longest_operation(), |size| {
        let (bytes, end) = (payload(size, size as u64), size + 2 * MARGIN);
        let buf = client.buffer(&bytes)?;
        client.endpoint.write_notify(&window, MARGIN, buf, end as u32, 0).map_err(Error::from)?;
        client.done()?;
        held[MARGIN..][..size].copy_from_slice(&bytes);
        let is_right = client.receive()? == digest(&held[..end]);
        ensure(is_right, "the server was notified before the right bytes had landed")
    })
}

pub(super) fn atomics(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    // Its bytes differ and carry into each other, so that a card with another byte order shows.
    const OPERAND: u64 = 0xf1e2_d3c4_b5a6_9788;
    plan.check_atomics()?;
    let (window, mut held) = (client.window()?, fill(client)?);
    let first = u64::from_le_bytes(std::array::from_fn(|at| held[8 + at]));
    let mut expect = |client: &mut Client, before: u64, after: u64| {
        let is_right = matches!(client.done()?, Outcome::Previous(found) if found == before);
        ensure(is_right, "an atomic found another value than the word held")?;
        held[8..16].copy_from_slice(&after.to_le_bytes());
        client.expect_window(&held[..24])
    };
    let sum = first.wrapping_add(OPERAND);
    client.endpoint.fetch_add(&window, 8, OPERAND, 0)?;
    expect(client, first, sum)?;
    client.endpoint.compare_swap(&window, 8, first, OPERAND, 0)?;
    expect(client, sum, sum)?;
    client.endpoint.compare_swap(&window, 8, sum, OPERAND, 0)?;
    expect(client, sum, OPERAND)?;
    Ok("an add, a swap that fails and one that succeeds".to_owned())
}

/// More than a send queue holds. No two adjoin, so none is merged.
fn pieces() -> Vec<Piece> {
    let lens = (1..=300).chain([(128 << 10) + 1, (1 << 20) + 1]);
    let place = |used: &mut usize, len| {
        let local = std::mem::replace(used, *used + len + MARGIN);
        Some(Piece { local, remote: WINDOW - *used, len })
    };
    lens.scan(0, place).collect()
}

pub(super) fn scatter(client: &mut Client, plan: &Plan<'_>) -> Tried<String> {
    let (window, mut theirs, pieces) = (client.window()?, fill(client)?, pieces());
    let (near, mut ours) = (Window::new(WINDOW, Rights::NONE)?, vec![0; WINDOW]);
    let can_read = plan.check_reads().is_ok();
    if can_read {
        client.endpoint.read_many(&window, &near, &pieces, 0)?;
        client.transferred()?;
        for Piece { local, remote, len } in pieces.iter().copied() {
            ours[local..][..len].copy_from_slice(&theirs[remote..][..len]);
        }
        let mut found = vec![0; WINDOW];
        near.read(0, &mut found)?;
        ensure(found == ours, MISREAD)?;
    }
    ours = payload(WINDOW, 1);
    near.write(0, &ours)?;
    client.endpoint.write_many(&window, &near, &pieces, 0)?;
    client.transferred()?;
    for Piece { local, remote, len } in pieces.iter().copied() {
        theirs[remote..][..len].copy_from_slice(&ours[local..][..len]);
    }
    client.expect_window(&theirs)?;
    Ok(format!("{} pieces, {}written", pieces.len(), if can_read { "read and " } else { "" }))
}

pub(super) fn revocation(client: &mut Client, _: &Plan<'_>) -> Tried<String> {
    let old = client.window()?;
    client.call(REVOKE, &[])?;
    client.arrivals.window = None;
    client.call(GRANT, &[])?;
    let new = client.wait(|arrivals| arrivals.window)?;
    client.write(&new, 0, b"granted")?;
    match client.write(&old, 0, b"revoked") {
        Err(Trouble::Library(Error::Revoked)) => client.expect_window(b"granted")?,
        outcome => outcome.and(Err(Trouble::Wrong("a revoked window was written")))?,
    }

    // A paused connection does not hear of the revocation, so the server's device has to refuse.
    client.endpoint.pause(client.conn);
    client.begin_call(REVOKE, &[])?;
    let start = Instant::now();
    let refusal = loop {
        if let Err(refusal) = client.write(&new, 0, b"too late") {
            break refusal;
        }
        ensure(start.elapsed() < client.patience, "a revoked window can still be written")?;
        std::thread::sleep(Duration::from_millis(1));
    };
    let how = match client.explain(refusal) {
        Trouble::Library(Error::Revoked) => {
            client.endpoint.resume(client.conn);
            client.response()?;
            "is refused"
        }
        Trouble::Closed(_) => "ends its connection, as it must",
        other => return Err(other),
    };
    Ok(format!("a window is granted anew, and a late write {how}"))
}
