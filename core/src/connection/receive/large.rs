//! Delivering a large message, from the sender's pool or from our own.
//!
//! Its `unsafe` rests on the invariants of the receive loop and of `connection/message.rs`.

use std::ptr::NonNull;
use std::time::Duration;

use super::{Other, hand_over};
use crate::CloseReason;
use crate::connection::{Handler, Host, Message};
use crate::memory::{Claim, Holding};
use crate::transport::{Borrowed, Link, Links};
use crate::wire::Violation;
use crate::wire::frame::{Incoming, Loan, TAGGED};
use crate::wire::tag::Tag;

#[inline(always)]
pub(super) fn deliver_large<'f, L: Link + 'f, H: Host>(
    host: &mut H,
    index: usize,
    incoming: Incoming<'_>,
    past_it: &L::Frames<'f>,
    handler: &mut dyn Handler<H>,
) -> Result<Other, Violation> {
    let connections = host.connections();
    if connections.slots[index].is_gated && connections.holds_request(index, incoming) {
        return Ok(Other::Blocked);
    }
    let (id, conn) = (connections.id, &mut connections.slots[index]);
    let loan = Loan::decode(incoming.body, conn.terms.max_receive)?;
    let (link, mut tab) =
        conn.with_tab::<L>(&mut connections.account).expect("the frame came by it");
    let mut fetched = None;
    let body = match link.borrow(loan, &mut tab)? {
        Borrowed::InPlace(bytes) => NonNull::from(bytes),
        Borrowed::Fetched(charged) => NonNull::from(&*fetched.insert(charged).buf),
        Borrowed::NotYet => return Ok(connections.wait_for_rest(index)),
        Borrowed::NoRoom(shortage) => {
            let claim = Claim::incoming(Holding::Fetched, loan.len, tab.is_peer_lost);
            connections.block_on(index, claim, shortage);
            return end_overdue_wait::<L, H>(host, index, (Tag::of(incoming), loan), past_it);
        }
    };
    link.consume(past_it);
    conn.meters.received.add(1, body.len());
    // SAFETY: the loan is given back, or the buffer dropped, only once the handler has ended or
    // has given the message up to `keep`.
    let message = unsafe { Message::large(conn.id, incoming.header, body, &mut fetched) };
    hand_over(host, index, incoming.kind & TAGGED != 0, message, handler);
    let connections = host.connections();
    connections.check_identity(id);
    match fetched {
        Some(unkept) => connections.account.recycle(unkept),
        None => connections.get(index).into_iter().for_each(L::end_borrow),
    }
    Ok(Other::Delivered)
}

/// A call's message that finds no room in time is left unread. Any other cannot be, so its
/// connection ends.
#[cold]
fn end_overdue_wait<'f, L: Link + 'f, H: Host>(
    host: &mut H,
    index: usize,
    (tag, loan): (Option<Tag>, Loan),
    past_it: &L::Frames<'f>,
) -> Result<Other, Violation> {
    let connections = host.connections();
    let (waited, conn) = (connections.waited_for_pool(index), &connections.slots[index]);
    let is_shed = tag.is_some_and(|tag| conn.sheds(tag));
    let is_forgone = tag
        .is_some_and(|tag| host.forgoes(index, tag, if is_shed { Duration::MAX } else { waited }));
    let connections = host.connections();
    if is_forgone && let Some(link) = connections.get::<L>(index) {
        link.forgo(loan)?;
        link.consume(past_it);
        connections.slots[index].meters.received.add(1, 0);
        return Ok(Other::Delivered);
    }
    if waited >= connections.endpoint.local.settings.operation_timeout {
        let why = "the pool had no room for a message within timeouts.operation; raise pool.size";
        connections.cut(index, CloseReason::TimedOut(why));
    }
    Ok(Other::Blocked)
}
