//! Sending to one subscriber, and catching it up in its turn.

use super::{Lag, Member, Topic, Topics, cost};
use crate::connection::{Connections, Declined, Need};
use crate::memory::{Holding, Urgency};
use crate::wire::tag::{Tag, kind};
use crate::{Ending, Event, SharedBuf};

/// Subscriptions of one connection that get their turn in one poll.
const TURNS: usize = 64;

/// A connection's members wait in a line for each kind of [`Need`], so that none stands behind
/// another that waits for something scarcer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FeedLine {
    Frame,
    Loan,
    Pool,
    Credit,
    /// It starts at a number that the topic has yet to reach, and needs nothing of its connection.
    Start,
}

const LINES: [FeedLine; 4] = [FeedLine::Frame, FeedLine::Loan, FeedLine::Pool, FeedLine::Credit];

impl FeedLine {
    fn of(need: Need) -> Self {
        match need {
            Need::Frame => Self::Frame,
            Need::Loan(_) => Self::Loan,
            Need::Pool => Self::Pool,
            Need::Credit => Self::Credit,
        }
    }
}

impl Member {
    #[inline]
    pub(super) fn tag(&self, kind: u8, serial: u64) -> Tag {
        Tag::new(kind, self.number, serial)
    }

    /// Under `Lag::Latest`, a gap leaves the credit to the message behind it.
    pub(super) fn gap_cost(&self) -> i64 {
        if self.lag == Lag::Latest { 0 } else { cost(0) as i64 }
    }

    pub(super) fn awaits_memory(&self) -> bool {
        matches!(self.line, Some((FeedLine::Loan | FeedLine::Pool, _)))
    }

    pub(super) fn is_early(&self) -> bool {
        matches!(self.line, Some((FeedLine::Start, _)))
    }

    /// A close waits for the backlog, so it must not wait for the subscriber's application too.
    #[inline]
    pub(super) fn check_credit(&self, connections: &Connections) -> Result<(), Declined> {
        let may_send = self.credit > 0 || !connections.slots[self.conn.index()].is_usable();
        if may_send { Ok(()) } else { Err(Declined::Until(Need::Credit)) }
    }

    /// As [`Connections::offer`]. A slow subscriber keeps each message from the pool for long, and so
    /// leaves room for those of faster ones.
    #[inline]
    pub(super) fn offer(
        &mut self,
        connections: &mut Connections,
        sequence: u64,
        body: &SharedBuf,
    ) -> Result<(), Declined> {
        self.check_credit(connections)?;
        let is_slow = self.probation > 0
            || self.lag.may_skip()
                && connections.lags_in_a_crowded_pool(self.conn.index(), body.len());
        let urgency = if is_slow { Urgency::CanWait } else { Urgency::Normal };
        connections.offer(self.conn.index(), self.tag(kind::PUBLISHED, sequence), body, urgency)?;
        self.credit -= cost(body.len()) as i64;
        Ok(())
    }
}

impl Topics {
    /// Has the member fed when its connection is next tended, unless it waits already.
    pub(super) fn feed_later(&mut self, connections: &mut Connections, key: usize) {
        let Member { conn, line, .. } = self.members[key];
        if line.is_none() {
            self.join_line(connections, key, Need::Frame);
            connections.nudge(conn.index());
        }
    }

    /// The same, and counts that its connection had no room.
    pub(super) fn fall_behind(&mut self, connections: &mut Connections, key: usize) {
        let Member { conn, line, .. } = self.members[key];
        connections.slots[conn.index()].meters.refusals.add(u64::from(line.is_none()));
        self.feed_later(connections, key);
    }

    pub(super) fn wait_for_start(&mut self, key: usize) {
        let member = &mut self.members[key];
        let line = &mut self.feeds[member.conn.index()].lines[FeedLine::Start as usize];
        member.line = Some((FeedLine::Start, line.push_back(key)));
    }

    pub(super) fn start_if_due(&mut self, connections: &mut Connections, key: usize) {
        if self.members[key].cursor <= self.topics[self.members[key].topic].next {
            self.leave_line(connections, key);
        }
    }

    fn join_line(&mut self, connections: &mut Connections, key: usize, need: Need) {
        let (member, line) = (&mut self.members[key], FeedLine::of(need));
        let (index, feeds) = (member.conn.index(), &mut self.feeds[member.conn.index()]);
        member.line = Some((line, feeds.lines[line as usize].push_back(key)));
        if let Need::Loan(claim) = need {
            feeds.refused_loan = Some(claim);
        }
        self.show_need(connections, index);
    }

    pub(super) fn leave_line(&mut self, connections: &mut Connections, key: usize) {
        let member = &mut self.members[key];
        if let (index, Some((line, place))) = (member.conn.index(), member.line.take()) {
            self.feeds[index].lines[line as usize].remove(place);
            self.show_need(connections, index);
        }
    }

    fn show_need(&self, connections: &mut Connections, index: usize) {
        let feeds = &self.feeds[index];
        let first = LINES.into_iter().find(|line| !feeds.lines[*line as usize].is_empty());
        connections.slots[index].details.layers.need = first.and_then(|line| match line {
            FeedLine::Frame => Some(Need::Frame),
            FeedLine::Loan => feeds.refused_loan.map(Need::Loan),
            FeedLine::Pool => Some(Need::Pool),
            FeedLine::Credit => Some(Need::Credit),
            FeedLine::Start => None,
        });
    }

    pub(crate) fn on_credit(&mut self, connections: &mut Connections, index: usize, tag: Tag) {
        // The publisher may have ended it meanwhile.
        let Some(&key) = self.feeds(index).members.get(&tag.number) else { return };
        let member = &mut self.members[key];
        member.credit = match member.lag {
            // Any message uses this up.
            Lag::Latest => 1,
            _ => member.credit.saturating_add_unsigned(tag.serial),
        };
        if matches!(member.line, Some((FeedLine::Credit, _))) {
            self.leave_line(connections, key);
            self.fall_behind(connections, key);
        }
    }

    /// Sends the connection's subscriptions what they are owed, in turn, while there is room.
    pub(crate) fn catch_up(&mut self, connections: &mut Connections, index: usize) {
        let is_usable = connections.slots[index].is_usable();
        let mut turns = 0..TURNS;
        for line in LINES.into_iter().filter(|line| *line != FeedLine::Credit || !is_usable) {
            while let Some(&key) = self.feeds[index].lines[line as usize].front() {
                if turns.next().is_none() {
                    return connections.nudge(index);
                }
                self.leave_line(connections, key);
                match self.feed(connections, key) {
                    Ok(()) => {}
                    Err(Declined::ForGood) => self.dismiss(connections, key, Ending::TooLarge),
                    Err(Declined::Until(need)) => {
                        self.join_line(connections, key, need);
                        if FeedLine::of(need) == line || !connections.slots[index].has_room() {
                            break;
                        }
                    }
                }
            }
        }
    }

    fn feed(&mut self, connections: &mut Connections, key: usize) -> Result<(), Declined> {
        let member = &mut self.members[key];
        let (index, topic) = (member.conn.index(), member.topic);
        if member.is_skipping {
            member.check_credit(connections)?;
            let gap = member.tag(kind::GAP, member.cursor);
            connections.offer(index, gap, &[][..], Urgency::Normal)?;
            (member.is_skipping, member.credit) = (false, member.credit - member.gap_cost());
        }
        for sequence in member.cursor..member.due_end() {
            self.members[key].offer(
                connections,
                sequence,
                self.topics[topic].backlog.body(sequence),
            )?;
            self.release(connections, key, sequence + 1);
        }
        if self.topics[topic].is_closed {
            // A connection that is closing has not been sent what was published since.
            let has_all = self.members[key].cursor >= self.topics[topic].next
                || connections.slots[index].is_usable();
            let ending = if has_all { Ending::TopicClosed } else { Ending::ConnectionClosed };
            self.dismiss(connections, key, ending);
        } else if let Some((len, source)) = self.members[key].holds_back {
            self.topics[topic].check_holder(connections, &self.members[key], len, source)?;
            self.let_topic_go_on(connections, key);
        }
        Ok(())
    }

    /// Notes that a member waits for nothing before `end` any more.
    pub(super) fn release(&mut self, connections: &mut Connections, key: usize, end: u64) {
        let member = &mut self.members[key];
        let (index, Topic { backlog, meters, .. }) =
            (member.conn.index(), &mut self.topics[member.topic]);
        meters.waiting.set(meters.waiting.get() - (end.min(member.due_end()) - member.cursor));
        for sequence in member.cursor..end.min(member.end) {
            let holdings = &connections.slots[index].holdings;
            connections.account.discharge(holdings, member.holding(), backlog.body(sequence));
            backlog.remove_waiter(sequence);
        }
        (member.cursor, member.end) = (end, member.end.max(end));
        if let Some(age) = member.age.take_if(|_| member.cursor == member.end) {
            self.feeds[index].sheddable.remove(age);
        }
        self.let_topic_go_on(connections, key);
    }

    pub(super) fn let_topic_go_on(&mut self, connections: &mut Connections, key: usize) {
        let member = &mut self.members[key];
        if member.holds_back.take().is_some() {
            match &self.topics[member.topic] {
                Topic { replica: Some(replica), .. } => replica.look_again(),
                Topic { id, .. } => connections.events.push_back(Event::TopicReady { topic: *id }),
            }
        }
    }
}

impl Member {
    /// The two are apart, so that an unread subscription with `Lag::Hold` leaves the others a backlog.
    pub(super) fn holding(&self) -> Holding {
        if self.lag == Lag::Hold { Holding::HeldBacklog } else { Holding::Backlog }
    }
}
