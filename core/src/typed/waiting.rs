//! The plain calls of one connection that wait for their turn.
//!
//! They are taken off the connection, since cancels, items and its end would all wait behind them there.

use std::collections::VecDeque;
use std::pin::pin;

use futures_util::future::{Either, select};

use super::tasks::Tasks;
use crate::handle::{Call, Connection};

/// Above what a client has open by default, with those that it has given up on.
const MOST_WAITING: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Waiting {
    calls: VecDeque<Call>,
    /// Since those that have expired were last let go of.
    arrivals: usize,
}

impl Waiting {
    /// A streamed call, or a plain one once fewer than `most` are `running`. `None` at the connection's end.
    pub(super) async fn next_to_start(
        &mut self,
        connection: &Connection,
        running: &mut Tasks,
        most: usize,
    ) -> Option<Call> {
        loop {
            let arrival = if self.calls.is_empty() {
                running.during(connection.next_call()).await
            } else if self.calls.len() >= MOST_WAITING {
                running.until_fewer_than(most).await;
                return self.calls.pop_front();
            } else {
                match select(pin!(running.until_fewer_than(most)), pin!(connection.next_call()))
                    .await
                {
                    Either::Left(_) => return self.calls.pop_front(),
                    Either::Right((arrival, _)) => arrival,
                }
            };
            let call = arrival.ok()??;
            if call.is_streamed() || self.calls.is_empty() && running.len() < most {
                return Some(call);
            }
            self.push(call);
        }
    }

    fn push(&mut self, call: Call) {
        self.calls.push_back(call);
        self.arrivals += 1;
        if self.arrivals > self.calls.len() / 2 {
            self.arrivals = 0;
            self.calls.retain(|call| !call.is_expired());
        }
    }
}
