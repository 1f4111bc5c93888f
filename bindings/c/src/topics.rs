//! Publishing and subscribing.

use std::ffi::c_int;

use sidelane::{Lag, SubscriptionId, TopicId};

use crate::arguments::{Data, Growable, Out, Text, flags};
use crate::buffer::{Offered, hand_over};
use crate::endpoint::{Endpoint, on_endpoint};
use crate::failure::{Failed, Result};
use crate::ids::{Id, conn_id};

const TOPIC_REFUSE_HOLD: u64 = 1;
const TOPIC_ACROSS_WORKERS: u64 = 2;
const LAG_HOLD: c_int = 0;
const LAG_SKIP: c_int = 1;
const LAG_DISCONNECT: c_int = 2;
const LAG_LATEST: c_int = 3;
const SUBSCRIBE_WAIT_FOR_TOPIC: u64 = 1;
const SUBSCRIBE_START_AT_LATEST: u64 = 2;

#[repr(C)]
pub struct TopicOptions {
    flags: u64,
    backlog: usize,
    history: usize,
}

// SAFETY: each field is eight bytes, and may be zero.
unsafe impl Growable for TopicOptions {
    const FIRST_SIZE: usize = 24;
}

impl TopicOptions {
    fn translate(&self) -> Result<sidelane::TopicOptions> {
        let [refuses_hold, is_across_workers] =
            flags(self.flags, [TOPIC_REFUSE_HOLD, TOPIC_ACROSS_WORKERS], "flags")?;
        let mut options = sidelane::TopicOptions::new().history(self.history);
        if self.backlog > 0 {
            options = options.backlog(self.backlog);
        }
        if refuses_hold {
            options = options.refuse_hold();
        }
        Ok(if is_across_workers { options.across_workers() } else { options })
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_topic_open(
    endpoint: Option<&Endpoint>,
    name: Text,
    topic: Out<Id<TopicId>>,
) -> c_int {
    let defaults = TopicOptions::zeroed();
    // SAFETY: that is its size.
    unsafe { sidelane_topic_open_with(endpoint, name, &defaults, size_of_val(&defaults), topic) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_topic_open_with(
    endpoint: Option<&Endpoint>,
    name: Text,
    options: *const TopicOptions,
    options_size: usize,
    topic: Out<Id<TopicId>>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        // SAFETY: it comes with its size.
        let options = unsafe { Growable::read(options, options_size, "options") }?.translate()?;
        topic.fill("topic", || {
            let topic = core.topic(name.get("name")?, options)?;
            endpoint.records.borrow_mut().topics.insert(topic);
            Ok(topic.into())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_topic_close(endpoint: Option<&Endpoint>, topic: Id<TopicId>) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        let open = endpoint.records.borrow_mut().topics.take(&topic.get()?);
        open.map(|topic| core.close_topic(topic)).ok_or_else(|| Failed::stale("topic"))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_publish(
    endpoint: Option<&Endpoint>,
    topic: Id<TopicId>,
    data: Data,
    size: usize,
    sequence: Out<u64>,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let published = core.publish(topic.get()?, unsafe { data.get(size, "data") }?);
        sequence.offer(published.map_err(|error| Failed::from(error).or_stale("topic"))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_publish_buffer(
    endpoint: Option<&Endpoint>,
    topic: Id<TopicId>,
    buffer: Offered,
    sequence: Out<u64>,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        let topic = topic.get()?;
        let published = hand_over!(buffer, |body| core.publish_buf(topic, body));
        sequence.offer(published.map_err(|failed| failed.or_stale("topic"))?)
    })
}

#[repr(C)]
pub struct SubscribeOptions {
    flags: u64,
    start_at: u64,
    instance: u64,
}

// SAFETY: each field is eight bytes, and may be zero.
unsafe impl Growable for SubscribeOptions {
    const FIRST_SIZE: usize = 24;
}

impl SubscribeOptions {
    fn translate(&self, lag: c_int) -> Result<sidelane::SubscribeOptions> {
        let [waits, starts_at_latest] =
            flags(self.flags, [SUBSCRIBE_WAIT_FOR_TOPIC, SUBSCRIBE_START_AT_LATEST], "flags")?;
        let options = sidelane::SubscribeOptions::new(match lag {
            LAG_HOLD => Lag::Hold,
            LAG_SKIP => Lag::Skip,
            LAG_DISCONNECT => Lag::Disconnect,
            LAG_LATEST => Lag::Latest,
            _ => return Err(Failed::invalid(format_args!("{lag} is not a SIDELANE_LAG_*"))),
        });
        let options = match (starts_at_latest, self.start_at, self.instance) {
            (false, 0, 0) => options,
            (true, 0, 0) => options.start_at_latest(),
            (false, 1.., 0) => options.start_at(self.start_at),
            (false, 1.., _) => options.resume(self.instance, self.start_at),
            _ => {
                return Err(Failed::invalid(
                    "`instance` needs `start_at`, and neither goes with START_AT_LATEST",
                ));
            }
        };
        Ok(if waits { options.wait_for_topic() } else { options })
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_subscribe(
    endpoint: Option<&Endpoint>,
    conn: u64,
    name: Text,
    lag: c_int,
    subscription: Out<Id<SubscriptionId>>,
) -> c_int {
    let (defaults, size) = (SubscribeOptions::zeroed(), size_of::<SubscribeOptions>());
    // SAFETY: that is its size.
    unsafe { sidelane_subscribe_with(endpoint, conn, name, lag, &defaults, size, subscription) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_subscribe_with(
    endpoint: Option<&Endpoint>,
    conn: u64,
    name: Text,
    lag: c_int,
    options: *const SubscribeOptions,
    options_size: usize,
    subscription: Out<Id<SubscriptionId>>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        // SAFETY: it comes with its size.
        let options =
            unsafe { Growable::read(options, options_size, "options") }?.translate(lag)?;
        let id = core.subscribe_with(conn_id(conn)?, name.get("name")?, &options)?;
        endpoint.records.borrow_mut().subscriptions.insert(id);
        subscription.offer(id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_unsubscribe(
    endpoint: Option<&Endpoint>,
    subscription: Id<SubscriptionId>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        let open = endpoint.records.borrow_mut().subscriptions.take(&subscription.get()?);
        open.map(|id| core.unsubscribe(id)).ok_or_else(|| Failed::stale("subscription"))
    })
}
