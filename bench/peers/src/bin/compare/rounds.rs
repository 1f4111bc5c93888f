//! Alternating short rounds, each between two readings of the floor.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contestant::Contestant;
use crate::host::Host;
use crate::memory::{self, Memory};
use crate::options::Options;
use crate::probe::Probe;
use crate::process::is_interrupted;
use crate::work::{Group, Work};
use crate::{driven, sidelane, ucx};

const DEFAULT_SECONDS: u64 = 420;
/// An entry is not tried again once it has failed this often in a row.
const MOST_FAILURES: usize = 2;
/// What a round's processes get beyond its length.
const PATIENCE: Duration = Duration::from_secs(20);

/// One contestant at one piece of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub work: Work,
    pub contestant: Contestant,
    pub settings: String,
}

#[derive(Serialize, Deserialize)]
pub struct Round {
    #[serde(flatten)]
    pub entry: Entry,
    pub at_seconds: f64,
    /// Just before it and just after it.
    pub floor_ns: [f64; 2],
    /// With the keys of `sidelane bench --json`.
    pub figures: Value,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    pub machine: String,
    pub works: Vec<Work>,
    /// Those that were entered, with their versions and the like.
    pub contestants: BTreeMap<Contestant, String>,
    pub rounds: Vec<Round>,
    pub failures: Vec<(Entry, String)>,
    pub memory: Option<Memory>,
}

/// What a contestant needs to run one round.
pub struct Turn<'a> {
    pub host: &'a Host,
    pub entry: &'a Entry,
    pub milliseconds: u64,
    pub probe: &'a mut Probe,
}

pub struct Outcome {
    pub floor_ns: [f64; 2],
    pub figures: Value,
    pub about: String,
}

impl Turn<'_> {
    pub fn patience(&self) -> Duration {
        PATIENCE + 2 * Duration::from_millis(self.milliseconds)
    }
}

/// The order of the work in one pass. The headline work comes again halfway, for more rounds.
fn pass_order(works: &[Work]) -> Vec<Work> {
    let headlines: Vec<_> = works.iter().copied().filter(|work| work.is_headline()).collect();
    let (first, second) = works.split_at(works.len() / 2);
    let again: &[Work] = if works.len() > 2 * headlines.len() { &headlines } else { &[] };
    [first, again, second].concat()
}

pub fn measure(options: &Options, host: &Host) -> Result<Results> {
    let entered = Contestant::SHARED_MEMORY.into_iter().filter(|&one| options.enters(one));
    let mut results = Results {
        machine: host.describe(),
        works: Work::chosen(options),
        contestants: entered.clone().map(|contestant| (contestant, String::new())).collect(),
        ..Results::default()
    };
    let entries_of = |work: Work| -> Vec<Entry> {
        let entries = |contestant: Contestant| {
            let settings = options.settings_of(contestant, contestant.settings(work));
            settings.into_iter().map(move |settings| Entry { work, contestant, settings })
        };
        entered.clone().filter(|one| one.takes_part(work)).flat_map(entries).collect()
    };
    let heats: Vec<_> = pass_order(&results.works).into_iter().map(entries_of).collect();

    if options.includes(Group::Memory) && options.enters(Contestant::Sidelane) {
        eprintln!("compare: memory");
        results.memory = Some(memory::measure(host));
    }
    let (mut probe, mut ucx) = (Probe::new(host.cores)?, ucx::Perftest::new(&options.ucx));
    let mut failures_in_a_row = HashMap::<_, usize>::new();
    let seconds = options.time.unwrap_or(options.rounds.map_or(DEFAULT_SECONDS, |_| u64::MAX));
    let (start, mut reported) = (Instant::now(), 0);
    for pass in 0..options.rounds.unwrap_or(u64::MAX) as usize {
        let attempts = results.rounds.len() + results.failures.len();
        // Each pass starts a heat with another contestant, so that none always follows the same.
        let turns = heats
            .iter()
            .flat_map(|heat| heat.iter().cycle().skip(pass % heat.len().max(1)).take(heat.len()));
        for entry in turns {
            let Entry { work, contestant, settings } = entry;
            let at_seconds = start.elapsed().as_secs_f64();
            if is_interrupted() || at_seconds >= seconds as f64 {
                return Ok(results);
            }
            if at_seconds as u64 / 30 > reported {
                reported = at_seconds as u64 / 30;
                eprintln!("compare: {} rounds in {at_seconds:.0} s", results.rounds.len());
            }
            let failures = failures_in_a_row.entry((work, contestant, settings)).or_default();
            if *failures >= MOST_FAILURES {
                continue;
            }
            let milliseconds = work.milliseconds(options.round_ms);
            let turn = Turn { host, entry, milliseconds, probe: &mut probe };
            let missing = options.missing.iter().find(|(named, _)| named == contestant);
            let outcome = match (missing, contestant) {
                (Some((_, why)), _) => Err(anyhow::anyhow!("{why}")),
                (_, Contestant::Sidelane) => sidelane::round(turn),
                (_, Contestant::Ucp | Contestant::Uct) => ucx.round(turn),
                _ => driven::round(turn),
            };
            match outcome {
                Ok(Outcome { floor_ns, figures, about }) => {
                    *failures = 0;
                    results.contestants.insert(*contestant, about);
                    let entry = entry.clone();
                    results.rounds.push(Round { entry, at_seconds, floor_ns, figures });
                }
                Err(_) if is_interrupted() => {}
                Err(error) => {
                    *failures += 1;
                    results.failures.push((entry.clone(), format!("{error:#}")));
                }
            }
        }
        if results.rounds.len() + results.failures.len() == attempts {
            break;
        }
    }
    Ok(results)
}
