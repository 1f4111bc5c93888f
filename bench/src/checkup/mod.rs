//! Trying every operation against a [`Server`](crate::Server), as `sidelane doctor --connect` does.

mod causes;
mod client;
mod messages;
mod older;
mod one_sided;
mod plan;
mod protocol;
mod report;
mod server;

use std::time::Duration;

use client::{Client, Tried, Trouble};
use plan::Plan;
use protocol::Host;
pub use report::Checkup;
use report::{Known, Status, Step};
pub(crate) use server::Checkups;
use sidelane::{Address, CloseReason, Config, Idle, Policy};

use crate::Op;
use crate::protocol::{Purpose, UNKNOWN_WORKLOAD};

/// Each says what it has tried.
type Trial = fn(&mut Client, &Plan<'_>) -> Tried<String>;

const TRIALS: [(&str, Trial); 11] = [
    ("send", messages::send),
    ("call", messages::call),
    ("burst", messages::burst),
    ("read", one_sided::read),
    ("write", one_sided::write),
    ("notify", one_sided::notify),
    ("atomic", one_sided::atomics),
    ("scatter", one_sided::scatter),
    ("revocation", one_sided::revocation),
    ("heartbeats", messages::heartbeats),
    ("close", messages::close),
];

/// Tries every operation against the [`Server`](crate::Server) at `address`, and checks every byte.
///
/// It waits for `timeouts.connect` to connect, and at most for `patience` for any one answer.
///
/// # Errors
///
/// Only for a configuration that cannot be used. What fails is in the result.
pub fn check_up(
    config: &Config,
    address: &Address,
    patience: Duration,
) -> sidelane::Result<Checkup> {
    let config = config.to_builder().clear_workers().pinning(Policy::Off).idle(Idle::Sleep);
    let visit = Visit { config: config.build()?, address, patience };
    let mut checkup = Checkup {
        address: address.to_string(),
        client: Known::Unconnected(Host::here()),
        server: None,
        steps: Vec::new(),
    };
    let outcome = match visit.connect(Purpose::Checkup) {
        Err(Trouble::Closed(CloseReason::Rejected { data, .. }))
            if data == UNKNOWN_WORKLOAD.as_bytes() =>
        {
            visit.try_older_server(&mut checkup)
        }
        client => client.and_then(|client| visit.try_everything(client, &mut checkup)),
    };
    if let Err(trouble) = outcome {
        let remedy = causes::remedy_for_connecting(&trouble, address);
        checkup.steps.push(Step { remedy, ..Step::new(Status::Error, "connect", trouble) });
    }
    Ok(checkup)
}

struct Visit<'a> {
    config: Config,
    address: &'a Address,
    patience: Duration,
}

impl Visit<'_> {
    fn connect(&self, purpose: Purpose) -> Tried<Client> {
        Client::connect(&self.config, self.address, purpose, self.patience)
    }

    /// Fails if there is no connection to go on with.
    fn try_everything(&self, mut client: Client, checkup: &mut Checkup) -> Tried {
        let ours = client.our_side().map_err(|trouble| client.explain(trouble))?;
        checkup.client = Known::Connected(Box::new(ours.clone()));
        let theirs = client.their_side().map_err(|trouble| client.explain(trouble))?;
        let plan = Plan { client: &ours, server: checkup.server.insert(theirs) };
        let steps = &mut checkup.steps;
        steps.push(Step::new(Status::Ok, "connect", "the server answers"));
        steps
            .extend(client.endpoint.peer(client.conn).into_iter().flat_map(causes::explain_choice));
        steps.extend(causes::compare_mtus(&plan));

        // Each further step would wait as long, to say the same.
        let mut is_hopeless = steps.iter().any(|step| step.severity == Status::Error);
        let mut kept = Some(client);
        for (subject, trial) in TRIALS {
            if is_hopeless {
                steps.push(Step::new(Status::Skipped, subject, "not tried after that error"));
                continue;
            }
            let mut client = kept.take().map_or_else(|| self.connect(Purpose::Checkup), Ok)?;
            let step = match trial(&mut client, &plan).map_err(|trouble| client.explain(trouble)) {
                Ok(tried) => Step::new(Status::Ok, subject, tried),
                Err(Trouble::Lacking(lack)) => Step::new(Status::Skipped, subject, lack),
                Err(trouble) => {
                    let remedy = causes::remedy_for_step(&trouble, &plan);
                    is_hopeless = remedy.is_some() || trouble.is_silence();
                    Step { remedy, ..Step::new(Status::Error, subject, trouble) }
                }
            };
            // After an error, what is still on its way would fail the next step too.
            kept = Some(client).filter(|client| client.is_open() && step.severity != Status::Error);
            steps.push(step);
        }
        Ok(())
    }

    fn try_older_server(&self, checkup: &mut Checkup) -> Tried {
        let ours = self.connect(Purpose::Silence)?.our_side()?;
        checkup.steps.push(older::warning());
        for op in Op::ALL {
            checkup.steps.push(older::try_workloads(&self.config, self.address, &ours, *op));
            if checkup.fault().is_some() {
                break;
            }
        }
        checkup.client = Known::Connected(Box::new(ours));
        Ok(())
    }
}
