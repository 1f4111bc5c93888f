//! What becomes of a message that a subscriber cannot be sent at once, by its [`Lag`].

use super::{Lag, Member, PROBATION, Topic, Topics};
use crate::connection::{Connections, Declined, Need};
use crate::memory::{Claim, Holding, Source, Urgency};
use crate::{CloseReason, Ending};

impl Topic {
    /// Whether a member that may miss nothing could take one more message of this length, into its
    /// connection or into the backlog. If not, gives the room that it needs first.
    #[inline(always)]
    pub(super) fn check_holder(
        &self,
        connections: &mut Connections,
        member: &Member,
        len: usize,
        source: Source,
    ) -> Result<(), Declined> {
        let index = member.conn.index();
        let (conn, is_waiting) = (&connections.slots[index], member.cursor < member.end);
        let claim = |holding| Claim::new(holding, len, source);
        if member.lag == Lag::Disconnect {
            // It is ended for its own lag, and not for what others hold of the pool.
            let is_short = !is_waiting
                && !connections.account.leaves_reserve(&conn.holdings, claim(Holding::Backlog));
            let is_only_short = is_short
                && connections.try_out(index, len, claim(Holding::Lent))
                    == Err(Declined::Until(Need::Pool));
            return if is_only_short { Err(Declined::Until(Need::Pool)) } else { Ok(()) };
        }
        if is_waiting && member.end - member.cursor >= self.options.backlog as u64 {
            return Err(Declined::Until(Need::Frame));
        }
        let backlog = claim(Holding::HeldBacklog).with(Urgency::Promised);
        if connections.account.admit(&conn.holdings, backlog).is_ok() || !conn.is_usable() {
            return Ok(());
        } else if is_waiting || member.line.is_some() {
            return Err(Declined::Until(Need::Frame));
        }
        member.check_credit(connections)?;
        // A message that its connection cannot carry ends the subscription, and so waits for nothing.
        match connections.try_out(index, len, claim(Holding::Lent)) {
            Err(Declined::ForGood) => Ok(()),
            outcome => outcome,
        }
    }
}

impl Topics {
    /// The member could not be sent the topic's newest message.
    pub(super) fn on_lagging(&mut self, connections: &mut Connections, key: usize, sequence: u64) {
        if self.members[key].is_early() {
            return self.start_if_due(connections, key);
        }
        let is_usable = connections.slots[self.members[key].conn.index()].is_usable();
        if self.members[key].lag != Lag::Hold {
            self.give_up_if_too_far_behind(connections, key, sequence);
        }
        let Some(member) = self.members.get_mut(key).filter(|_| is_usable) else { return };
        if member.is_replaying() {
            member.replay_end = sequence + 1;
            self.topics[member.topic].meters.waiting.add(1);
        } else {
            self.hold_over(connections, key, sequence);
        }
    }

    /// Has the member wait for one more message in the backlog, unless its policy gives up on that.
    pub(super) fn hold_over(&mut self, connections: &mut Connections, key: usize, sequence: u64) {
        let may_wait =
            self.members[key].lag == Lag::Hold || self.make_room(connections, key, sequence);
        // One that was replaying may have skipped past it.
        let Some(member) = self.members.get_mut(key).filter(|member| member.end <= sequence) else {
            return;
        };
        if !may_wait {
            return self.give_up(connections, key, sequence + 1);
        }
        let (index, Topic { backlog, meters, .. }) =
            (member.conn.index(), &mut self.topics[member.topic]);
        meters.waiting.add(u64::from(!member.is_replaying()));
        backlog.add_waiter(sequence);
        member.end = sequence + 1;
        connections.account.charge(
            &connections.slots[index].holdings,
            member.holding(),
            backlog.body(sequence).extent(),
        );
        if member.lag != Lag::Hold && member.age.is_none() {
            member.age = Some(self.feeds[index].sheddable.push_back(key));
        }
        // It stood in line for room to take a new message, which is more than one that it holds needs.
        if member.holds_back.is_some() {
            self.leave_line(connections, key);
        }
        self.fall_behind(connections, key);
    }

    /// Gives up on what has waited longest, until the member may wait for this message too.
    fn make_room(&mut self, connections: &mut Connections, key: usize, sequence: u64) -> bool {
        while let Some(member) = self.members.get(key).filter(|member| member.end <= sequence) {
            let (index, body) =
                (member.conn.index(), self.topics[member.topic].backlog.body(sequence));
            let claim = connections.account.claim_for(Holding::Backlog, body.extent());
            let (account, holdings) = (&connections.account, &connections.slots[index].holdings);
            // Those that may skip wait for the newest alone, rather than leave none for faster ones.
            let is_in_the_way = member.lag.may_skip()
                && member.cursor < member.end
                && account.is_crowded_for(holdings, body.len());
            if is_in_the_way {
                self.give_up(connections, key, member.end);
                continue;
            } else if account.admit(holdings, claim.with(Urgency::Promised)).is_ok() {
                return true;
            }
            let Some(&oldest) = self.feeds[index].sheddable.front() else { break };
            self.give_up(connections, oldest, self.members[oldest].end);
        }
        false
    }

    /// For a member without `Lag::Hold`, as the message with this number is published.
    fn give_up_if_too_far_behind(
        &mut self,
        connections: &mut Connections,
        key: usize,
        sequence: u64,
    ) {
        let member = &self.members[key];
        // What the history still has is no part of its backlog.
        let behind = if member.is_replaying() { member.end } else { sequence } - member.cursor;
        let is_too_far = member.is_skipping
            || member.lag == Lag::Latest
            || behind >= self.topics[member.topic].options.backlog as u64;
        if member.waiting() > 0 && is_too_far {
            self.give_up(connections, key, member.end);
        }
    }

    /// The messages from the topic's next up to `end` will never come.
    pub(super) fn skip_to(&mut self, connections: &mut Connections, key: usize, end: u64) {
        self.disband(connections, key);
        for place in (0..self.topics[key].members.len()).rev() {
            let member = self.topics[key].members[place];
            if self.members[member].is_early() && self.members[member].cursor <= end {
                self.leave_line(connections, member);
            }
            if self.members[member].cursor < end {
                self.give_up(connections, member, end);
            }
        }
        self.forget_unneeded(connections, key);
        self.topics[key].next = end;
        self.topics[key].meters.newest.set(end - 1);
    }

    /// Has the member miss all before `end` and all that it was to replay, or ends it.
    fn give_up(&mut self, connections: &mut Connections, key: usize, end: u64) {
        let member = &mut self.members[key];
        let (end, meters) = (end.max(member.replay_end), &self.topics[member.topic].meters);
        if member.lag != Lag::Disconnect {
            member.missed += end - member.cursor;
            meters.missed.add(end - member.cursor);
            (member.is_skipping, member.probation) = (true, PROBATION);
            // Word of the gap needs no loan, and has a handle give back a frame that is unread.
            if member.lag == Lag::Latest && member.awaits_memory() {
                self.leave_line(connections, key);
            }
            self.release(connections, key, end);
            self.fall_behind(connections, key);
        } else {
            meters.too_slow.add(1);
            let (conn, topic) = (member.conn, self.topics[member.topic].name.clone());
            connections.endpoint.report(move |board| tracing::warn!(worker = board.name, %conn, topic, "a subscriber is too slow"));
            self.dismiss(connections, key, Ending::TooSlow);
            connections.begin_close(conn.index(), CloseReason::Local);
        }
    }
}
