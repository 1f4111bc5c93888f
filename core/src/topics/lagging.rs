//! What becomes of a message that a subscriber cannot be sent at once, by its [`Lag`].

use super::{Lag, PROBATION, Topics};
use crate::connection::{Connections, Need};
use crate::memory::{Claim, Holding, Source, Urgency};
use crate::{CloseReason, Ending};

impl Topics {
    /// Whether a member that may miss nothing could take one more message of this length, into its
    /// connection or into the backlog. If not, gives the room that it needs first.
    #[inline]
    pub(super) fn check_holder(
        &self,
        connections: &mut Connections,
        key: usize,
        len: usize,
        source: Source,
    ) -> Result<(), Option<Need>> {
        let member = &self.members[key];
        let (index, topic) = (member.conn.index(), &self.topics[member.topic]);
        let (conn, is_waiting) = (&connections.slots[index], member.cursor < member.end);
        let claim = |holding| Claim::new(holding, len, source);
        if member.lag == Lag::Disconnect {
            // It is ended for its own lag, and not for what others hold of the pool.
            let is_short = !is_waiting
                && !connections.account.leaves_reserve(&conn.holdings, claim(Holding::Backlog));
            let is_only_short = is_short
                && connections.try_out(index, len, claim(Holding::Lent)) == Err(Some(Need::Pool));
            return if is_only_short { Err(Some(Need::Pool)) } else { Ok(()) };
        }
        if is_waiting && topic.next - member.cursor >= topic.options.backlog as u64 {
            return Err(Some(Need::Frame));
        }
        let backlog = claim(Holding::HeldBacklog).with(Urgency::Promised);
        if connections.account.admit(&conn.holdings, backlog).is_ok() || !conn.is_usable() {
            return Ok(());
        } else if is_waiting || member.line.is_some() {
            return Err(Some(Need::Frame));
        }
        member.check_credit(connections)?;
        // A message that its connection cannot carry ends the subscription, and so waits for nothing.
        connections
            .try_out(index, len, claim(Holding::Lent))
            .or_else(|need| need.map_or(Ok(()), |_| Err(need)))
    }

    /// Has the member wait for the topic's newest message, unless its policy gives up on that.
    pub(super) fn hold_over(&mut self, connections: &mut Connections, key: usize, sequence: u64) {
        let may_wait =
            self.members[key].lag == Lag::Hold || self.make_room(connections, key, sequence);
        let Some(member) = self.members.get_mut(key) else { return };
        if !may_wait {
            return self.give_up(connections, key, sequence + 1);
        }
        let (index, backlog) = (member.conn.index(), &mut self.topics[member.topic].backlog);
        backlog.add_waiter(sequence);
        member.end = sequence + 1;
        connections.account.charge(
            &connections.slots[index].holdings,
            member.holding(),
            backlog.body(sequence),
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
        self.give_up_if_too_far_behind(connections, key, sequence);
        while let Some(member) = self.members.get(key) {
            let (index, body) =
                (member.conn.index(), self.topics[member.topic].backlog.body(sequence));
            let claim = connections.account.claim_for(Holding::Backlog, body.extent());
            let (account, holdings) = (&connections.account, &connections.slots[index].holdings);
            // Those that may skip wait for the newest alone, rather than leave none for faster ones.
            let is_in_the_way = member.lag == Lag::Skip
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
    pub(super) fn give_up_if_too_far_behind(
        &mut self,
        connections: &mut Connections,
        key: usize,
        sequence: u64,
    ) {
        let member = &self.members[key];
        let most = if member.is_skipping { 1 } else { self.topics[member.topic].options.backlog };
        if member.cursor < member.end && sequence - member.cursor >= most as u64 {
            self.give_up(connections, key, member.end);
        }
    }

    /// Has the member miss all before `end`, or ends it.
    fn give_up(&mut self, connections: &mut Connections, key: usize, end: u64) {
        let member = &mut self.members[key];
        if member.lag == Lag::Skip {
            member.missed += end - member.cursor;
            (member.is_skipping, member.probation) = (true, PROBATION);
            self.release(connections, key, end);
            self.fall_behind(connections, key);
        } else {
            let (conn, topic) = (member.conn, self.topics[member.topic].name.clone());
            connections.endpoint.report(move |board| tracing::warn!(worker = board.name, %conn, topic, "a subscriber is too slow"));
            self.dismiss(connections, key, Ending::TooSlow);
            connections.begin_close(conn.index(), CloseReason::Local);
        }
    }
}
