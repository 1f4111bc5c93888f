//! A client's side of connecting: name lookup, redirects, fallbacks and back-off.
//!
//! An attempt starts at one address of the plan and has one deadline, however many redirects and
//! IP addresses it goes through. Each of a name's IP addresses gets an equal share of what is left.
//! A round is an attempt at each address. Every try has a channel of its own, of any transport.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Party;
use super::controller::Controller;
use super::session::{Session, Stage};
use crate::base::next_serial;
use crate::config::Settings;
use crate::transport::Target;
use crate::wire::refusal::{Refusal, more_telling};
use crate::{Address, CloseReason, Error, Transport};

const MAX_REDIRECTS: usize = 8;
/// The wait between tries grows from the first to the longest. Shorter ones would find a restarted
/// server sooner, and load a dead one's host more.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub(crate) struct Plan {
    /// Never empty.
    pub(crate) addresses: Vec<Address>,
    /// How long to go on starting new rounds.
    pub(crate) patience: Duration,
    pub(crate) follows_redirects: bool,
    /// Whether to pause first, so that a server that accepts and closes is not hammered.
    pub(crate) is_reconnect: bool,
}

pub(super) struct Dial {
    plan: Plan,
    started: Instant,
    backoff: Duration,
    next_address: usize,
    /// Whether any failure in this round may be temporary, so that another round is worth trying.
    round_has_hope: bool,
    /// Where this attempt has been, ending with where it is. Empty between attempts.
    visited: Vec<Address>,
    /// That on which the last of those is dialled.
    pub(super) transport: Transport,
    /// What that address came to, less those that were tried, and why they failed.
    candidates: VecDeque<Target>,
    failure: Option<CloseReason>,
    attempt_deadline: Instant,
    /// Tells the awaited name lookup from abandoned ones.
    lookup: u64,
}

impl Dial {
    pub(super) fn target(&self) -> &Address {
        self.visited.last().unwrap_or(&self.plan.addresses[0])
    }

    pub(super) fn is_resting(&self) -> bool {
        self.visited.is_empty()
    }

    /// Between half and all of a time that doubles, so that clients do not come back in step.
    fn next_pause(&mut self, now: Instant, jitter: u8) -> Duration {
        let pause = self.backoff.mul_f32(0.5 + f32::from(jitter) / 512.0);
        self.backoff = LONGEST_BACKOFF.min(self.backoff * 2);
        pause.min(self.plan.patience.saturating_sub(now - self.started))
    }

    fn check_redirect(&self, to: &Address, settings: &Settings) -> Result<(), &'static str> {
        let is_auto = |address: &Address| address.transport() == Transport::Auto;
        let is_tls = |address: &Address| settings.first_transport(address) == Transport::Tls;
        // A meeting over TLS may go on to RDMA, which is not encrypted.
        let may_move_to_rdma =
            |address| is_auto(address) && settings.auto_transports.contains(&Transport::Rdma);
        let stays_on_tls = |address| is_tls(address) && !may_move_to_rdma(address);
        if !self.plan.follows_redirects {
            Err("this client refuses redirects")
        } else if to.is_same_host() && !self.target().is_same_host() {
            Err("a remote server cannot send a client to shared memory")
        } else if is_tls(self.target()) && !is_tls(to)
            || stays_on_tls(self.target()) && !stays_on_tls(to)
        {
            Err("a redirect cannot leave TLS")
        } else if self.visited.iter().any(is_auto)
            && !is_auto(to)
            && !settings.auto_transports.contains(&to.transport())
        {
            Err("this client's auto.transports does not list that transport")
        } else if self.visited.contains(to) {
            Err("the redirects form a loop")
        } else if self.visited.len() > MAX_REDIRECTS {
            Err("8 redirects are the most that are followed")
        } else {
            Ok(())
        }
    }

    /// The next try's share of the attempt's time.
    fn time_for_next(&self, now: Instant) -> Duration {
        self.attempt_deadline.saturating_duration_since(now) / self.candidates.len().max(1) as u32
    }
}

fn might_pass(reason: &CloseReason) -> bool {
    use CloseReason::{NoListener, NoSuchService, PeerLost, TimedOut, Unavailable, Unreachable};
    matches!(
        reason,
        NoListener | NoSuchService | Unreachable(_) | Unavailable(_) | TimedOut(_) | PeerLost(_)
    )
}

impl Controller {
    /// Ends the current try, and returns what the next one starts from.
    fn hang_up(&mut self, serial: u64) -> Option<(&mut Dial, &dyn Party)> {
        let Session { stage: Stage::Dialing(dial), meeting, channel, party: Some(party), .. } =
            self.sessions.get_mut(&serial)?
        else {
            return None;
        };
        party.on_hang_up();
        if meeting.take().is_some() {
            let window = party.offer().and_then(|offer| offer.window.as_ref());
            window.inspect(|window| window.release_unused_atomics());
        }
        (*channel, dial.lookup) = (None, next_serial());
        Some((dial, &**party))
    }

    pub(crate) fn connect(&mut self, serial: u64, party: Box<dyn Party>, plan: Plan) {
        let now = self.now();
        let mut dial = Dial {
            plan,
            started: now,
            backoff: FIRST_BACKOFF,
            next_address: 0,
            round_has_hope: false,
            visited: Vec::new(),
            transport: Transport::Auto,
            candidates: VecDeque::new(),
            failure: None,
            attempt_deadline: now,
            lookup: 0,
        };
        let pause =
            dial.plan.is_reconnect.then(|| dial.next_pause(now, self.commands.realm.jitter()));
        self.sessions
            .insert(serial, Session::new(Stage::Dialing(Box::new(dial)), None, Some(party)));
        match pause {
            Some(pause) => self.set_deadline(serial, Some(pause)),
            None => self.begin_attempt(serial),
        }
    }

    pub(super) fn begin_attempt(&mut self, serial: u64) {
        let now = self.now();
        let Some((dial, party)) = self.hang_up(serial) else { return };
        dial.visited = vec![dial.plan.addresses[dial.next_address].clone()];
        dial.attempt_deadline = now + party.settings().connect_timeout;
        self.resolve(serial);
    }

    /// Finds out what the attempt's current address comes to.
    fn resolve(&mut self, serial: u64) {
        let (now, commands) = (self.now(), self.commands.clone());
        let Some((dial, party)) = self.hang_up(serial) else { return };
        let transport = commands.realm.transport_of(dial.target(), party.settings());
        (dial.transport, dial.candidates, dial.failure) = (transport, VecDeque::new(), None);
        let (address, lookup, time) = (dial.target().clone(), dial.lookup, dial.time_for_next(now));
        self.set_deadline(serial, Some(time));
        if let Err(error) = self.setups.get(transport).and_then(|setup| setup.check_host()) {
            return self.on_attempt_failed(serial, error.into());
        }
        if !commands.realm.may_block_on(&address) {
            return self.on_resolved(serial, lookup, commands.realm.targets_to_dial(&address));
        }
        // A lookup can block for many seconds and cannot be cancelled.
        let look_up = move || {
            let found = commands.realm.targets_to_dial(&address);
            commands.send(move |controller| controller.on_resolved(serial, lookup, found));
        };
        if let Err(cause) = sidelane_polling::spawn("sidelane-lookup", look_up) {
            self.on_attempt_failed(serial, Error::os("start a name lookup", cause).into());
        }
    }

    pub(super) fn on_resolved(
        &mut self,
        serial: u64,
        lookup: u64,
        found: Result<Vec<Target>, CloseReason>,
    ) {
        let Some(Session { stage: Stage::Dialing(dial), .. }) = self.sessions.get_mut(&serial)
        else {
            return;
        };
        match found {
            _ if dial.lookup != lookup => {}
            Ok(found) => {
                dial.candidates = found.into();
                self.try_next_candidate(serial);
            }
            Err(reason) => self.on_attempt_failed(serial, reason),
        }
    }

    fn try_next_candidate(&mut self, serial: u64) {
        let now = self.now();
        let Some((dial, party)) = self.hang_up(serial) else { return };
        let (time, transport, settings) =
            (dial.time_for_next(now), dial.transport, party.settings().clone());
        let address = dial.target().clone();
        let candidate = dial.candidates.pop_front().expect("an address comes to at least one");
        self.set_deadline(serial, Some(time));
        let setup = self.setups.get(transport).map_err(CloseReason::from);
        match setup.and_then(|setup| setup.dial(&candidate, address.host(), &settings, serial)) {
            Ok(channel) => {
                self.sessions.entry(serial).and_modify(|session| session.channel = Some(channel));
                self.advance(serial);
            }
            Err(reason) => self.on_attempt_failed(serial, reason),
        }
    }

    pub(super) fn on_refused(&mut self, serial: u64, refusal: Refusal) {
        let Some((dial, party)) = self.hang_up(serial) else { return };
        let reason = match refusal.into_reason().map_err(|to| to.parse::<Address>()) {
            Ok(reason) => reason,
            Err(Err(_)) => CloseReason::Protocol("a redirect names no valid address"),
            Err(Ok(to)) => match dial.check_redirect(&to, party.settings()) {
                Err(why) => CloseReason::Redirected { to, why },
                Ok(()) => {
                    dial.visited.push(to);
                    return self.resolve(serial);
                }
            },
        };
        self.on_attempt_failed(serial, reason);
    }

    pub(super) fn on_attempt_failed(&mut self, serial: u64, reason: CloseReason) {
        let (now, jitter) = (self.now(), self.commands.realm.jitter());
        let Some((dial, _)) = self.hang_up(serial) else { return };
        if matches!(reason, CloseReason::Rejected { .. } | CloseReason::Redirected { .. }) {
            return self.cancel(serial, reason);
        }
        let reason = more_telling(dial.failure.take(), reason);
        if !dial.candidates.is_empty() {
            dial.failure = Some(reason);
            return self.try_next_candidate(serial);
        }
        dial.visited.clear();
        // This host had all that the last connection needed, so what it lacks now may come back, as
        // a removed device does.
        let is_lack = matches!(reason, CloseReason::Failed(Error::Host(_)));
        dial.round_has_hope |= might_pass(&reason) || is_lack && dial.plan.is_reconnect;
        dial.next_address = (dial.next_address + 1) % dial.plan.addresses.len();
        let pause = if dial.next_address > 0 {
            Duration::ZERO
        } else if std::mem::take(&mut dial.round_has_hope)
            && now - dial.started < dial.plan.patience
        {
            dial.next_pause(now, jitter)
        } else {
            return self.cancel(serial, reason);
        };
        self.set_deadline(serial, Some(pause));
    }
}
