//! The publisher's workers, and subscribers of both kinds. A publisher tries again only on the event
//! that a refusal promises.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use sidelane::handle::{Connection, Update};
use sidelane::testing::Spawner;
use sidelane::{
    ConnId, ConnectOptions, Context, Ending, Error, Event, Handler, Lag, SubscriptionId, TopicId,
};

use super::ADDRESS;
use super::record::{Follower, NAMES, Record};
use crate::ledger::BEAT;

pub struct Outlet {
    pub id: TopicId,
    pub opening: usize,
    pub unsent: u32,
    pub is_held: bool,
}

pub struct Publisher {
    pub record: Rc<Record>,
    /// By name.
    pub outlets: [Option<Outlet>; 2],
}

impl Publisher {
    pub fn publish(&mut self, cx: &mut Context<'_>) {
        for outlet in self.outlets.iter_mut().flatten() {
            while outlet.unsent > 0 && !outlet.is_held {
                let next = self.record.openings.borrow()[outlet.opening].next;
                match cx.publish(outlet.id, &self.record.message(outlet.opening, next)) {
                    Ok(sequence) => {
                        assert_eq!(sequence, next, "the workers number a topic differently");
                        self.record.openings.borrow_mut()[outlet.opening].next += 1;
                        outlet.unsent -= 1;
                    }
                    Err(Error::Full | Error::PoolEmpty) => {
                        outlet.is_held = true;
                        self.record.ledger.note("publish refused", next);
                    }
                    Err(error) => panic!("{error}"),
                }
            }
        }
    }

    fn go_on(&mut self, cx: &mut Context<'_>, is_meant: impl Fn(TopicId) -> bool) {
        let meant = self.outlets.iter_mut().flatten().filter(|outlet| is_meant(outlet.id));
        meant.for_each(|outlet| outlet.is_held = false);
        self.publish(cx);
    }
}

impl Handler for Publisher {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::TopicReady { topic, .. } => self.go_on(cx, |id| id == topic),
            Event::PoolReady => self.go_on(cx, |_| true),
            _ => {}
        }
    }
}

/// A handler that resumes its subscriptions itself.
pub struct Subscriber {
    record: Rc<Record>,
    random: Rng,
    conn: Option<ConnId>,
    pub followers: BTreeMap<SubscriptionId, Follower>,
    /// The names and positions of those that have ended.
    ended: Vec<(usize, (u64, u64))>,
}

impl Subscriber {
    pub fn new(record: &Rc<Record>, random: Rng) -> Self {
        let (followers, ended) = Default::default();
        Self { record: record.clone(), random, conn: None, followers, ended }
    }

    pub fn act(&mut self, cx: &mut Context<'_>) {
        let reconnect = ConnectOptions::new().reconnect();
        let conn = *self.conn.get_or_insert_with(|| cx.connect_with(ADDRESS, &reconnect).unwrap());
        if self.followers.len() < 4 && self.random.u8(..4) > 0 {
            let follower = Follower::new(&self.record, &mut self.random, self.ended.pop());
            if let Ok(id) = cx.subscribe_with(conn, NAMES[follower.name], &follower.options) {
                self.followers.insert(id, follower);
            }
        } else if let Some(id) = self.random.choice(self.followers.keys()) {
            cx.unsubscribe(*id);
        }
    }

    fn follower(&mut self, id: SubscriptionId) -> &mut Follower {
        self.followers.get_mut(&id).expect("no event comes after a subscription's end")
    }
}

impl Handler for Subscriber {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Subscribed { subscription, first, instance, .. } => {
                self.follower(subscription).on_start(instance, first)
            }
            Event::Published { subscription, sequence, message, .. } => {
                self.follower(subscription).on_message(sequence, &message)
            }
            Event::Missed { subscription, sequences, .. } => {
                self.follower(subscription).on_gap(sequences)
            }
            Event::Unsubscribed { subscription, reason, .. } => {
                let follower = self.followers.remove(&subscription).expect("it ends once");
                follower.on_end(reason);
                if reason == Ending::TopicClosed {
                    follower.check_it_had_all();
                }
                let position = follower.position.filter(|_| self.random.bool());
                self.ended.extend(position.map(|position| (follower.name, position)));
            }
            Event::Draining { conn, .. } => cx.close(conn),
            Event::Closed { successor, .. } => self.conn = successor,
            _ => {}
        }
    }
}

/// A subscription of a handle, which renews it. `is_over` once it has ended.
pub struct Task {
    pub follower: Follower,
    pub is_over: bool,
}

pub async fn follow(
    record: Rc<Record>,
    task: Rc<RefCell<Task>>,
    connection: Connection,
    (tasks, mut random): (Spawner, Rng),
) {
    let (name, options) = (task.borrow().follower.name, task.borrow().follower.options);
    let ending = match connection.subscribe_with(NAMES[name], &options).await {
        Ok(subscription) => loop {
            if random.u8(..40) == 0 && !record.ledger.is_resting.get() {
                tasks.sleep(BEAT * random.u32(..10)).await;
            }
            let instance = subscription.instance();
            match subscription.recv().await {
                Ok(Some(update)) => check(&mut task.borrow_mut().follower, instance, update),
                Ok(None) => break Ending::TopicClosed,
                Err(Error::Unsubscribed(ending)) => break ending,
                Err(error) => panic!("{error}"),
            }
        },
        Err(Error::Unsubscribed(ending)) => ending,
        Err(error) => panic!("{error}"),
    };
    task.borrow().follower.on_end(ending);
    task.borrow_mut().is_over = true;
}

/// A handle does not say where a subscription starts, when it was renewed, or what `Lag::Latest` skips.
fn check(follower: &mut Follower, instance: u64, update: Update) {
    let first = match &update {
        Update::Message { sequence, .. } => *sequence,
        Update::Missed(sequences) => sequences.start,
        Update::Restarted { first, instance, .. } => return follower.on_restart(*instance, *first),
        other => panic!("{other:?}"),
    };
    let is_latest = follower.lag == Lag::Latest;
    if follower.position.is_none() {
        follower.on_start(instance, follower.first_asked().filter(|_| is_latest).unwrap_or(first));
    }
    follower.joined_at = u64::MAX;
    match (update, follower.position) {
        (Update::Message { message, .. }, Some((_, next))) => {
            if is_latest && next < first {
                follower.on_gap(next..first);
            }
            follower.on_message(first, &message);
        }
        (Update::Missed(sequences), _) if !is_latest => follower.on_gap(sequences),
        other => panic!("{other:?}"),
    }
}
