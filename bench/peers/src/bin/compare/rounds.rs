//! Alternating short rounds, each between two readings of the floor.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::contestant::Contestant;
use crate::host::Host;
use crate::memory::{self, Memory, Reading};
use crate::options::{Options, Transport};
use crate::placement::steady;
use crate::probe::Probe;
use crate::process::is_interrupted;
use crate::schedule::Schedule;
use crate::work::{Group, Work};
use crate::{driven, sidelane, tcp, ucx};

const SHARED_MEMORY_SECONDS: u64 = 420;
const TCP_SECONDS: u64 = 300;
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
    #[serde(default)]
    pub transport: Transport,
    pub machine: String,
    pub works: Vec<Work>,
    /// Those that were entered, with their versions and the like.
    pub contestants: BTreeMap<Contestant, String>,
    pub rounds: Vec<Round>,
    pub failures: Vec<(Entry, String)>,
    pub memory: Option<Memory>,
    /// Over TCP, of each end of an idle connection.
    pub idle_memory: Option<Reading>,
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

fn entries(options: &Options, results: &Results) -> Vec<Entry> {
    let mut entries = Vec::new();
    for &work in &results.works {
        for &contestant in results.contestants.keys().filter(|one| one.takes_part(work)) {
            let settings = options.settings_of(contestant, contestant.settings(work));
            entries.extend(settings.into_iter().map(|settings| Entry {
                work,
                contestant,
                settings,
            }));
        }
    }
    entries
}

pub fn measure(options: &Options, host: &Host) -> Result<Results> {
    let (contestants, default_seconds): (&[_], _) = match options.transport {
        Transport::Tcp => (&tcp::CONTESTANTS, TCP_SECONDS),
        _ => (&Contestant::SHARED_MEMORY, SHARED_MEMORY_SECONDS),
    };
    let entered = contestants.iter().copied().filter(|&one| options.enters(one));
    let works = Work::chosen(options);
    let takes_part = |one: &Contestant| {
        *one == Contestant::Sidelane || works.iter().any(|work| one.takes_part(*work))
    };
    let mut results = Results {
        transport: options.transport,
        machine: host.describe(),
        works: works.clone(),
        contestants: entered
            .filter(takes_part)
            .map(|contestant| (contestant, String::new()))
            .collect(),
        ..Results::default()
    };
    if options.includes(Group::Memory) && options.enters(Contestant::Sidelane) {
        eprintln!("compare: memory");
        match options.transport {
            Transport::Tcp => results.idle_memory = Some(tcp::idle_memory(host)),
            _ => results.memory = Some(memory::measure(host)),
        }
    }
    let entries = entries(options, &results);
    let mut schedule =
        Schedule::new(entries.iter().map(|entry| (entry.work, entry.contestant)), options.rounds);
    let (mut probe, mut ucx) = (Probe::new(host.cores)?, ucx::Perftest::new(&options.ucx));
    let seconds = options.time.unwrap_or(options.rounds.map_or(default_seconds, |_| u64::MAX));
    let (start, mut reported, mut floor) = (Instant::now(), 0, probe.read());
    while let Some(index) = schedule.next(floor) {
        let (entry, at_seconds) = (entries[index].clone(), start.elapsed().as_secs_f64());
        if is_interrupted() || at_seconds >= seconds as f64 {
            break;
        }
        if at_seconds as u64 / 30 > reported {
            reported = at_seconds as u64 / 30;
            eprintln!("compare: {} rounds in {at_seconds:.0} s", results.rounds.len());
        }
        let milliseconds = entry.work.milliseconds(options.round_ms);
        let turn = Turn { host, entry: &entry, milliseconds, probe: &mut probe };
        let missing = options.missing.iter().find(|(named, _)| *named == entry.contestant);
        let outcome = match (missing, entry.contestant) {
            (Some((_, why)), _) => Err(anyhow!("{why}")),
            _ if matches!(entry.work, Work::Sleeping { .. })
                || entry.work.is_from_tasks()
                || entry.work.subscribers().is_some() =>
            {
                driven::round(turn)
            }
            (_, Contestant::Sidelane) => match entry.work {
                Work::Tcp(work) => tcp::round(turn, work),
                Work::FromC { .. } => driven::round(turn),
                _ => sidelane::round(turn),
            },
            (_, Contestant::Ucp | Contestant::Uct) => ucx.round(turn),
            _ => driven::round(turn),
        };
        match outcome {
            Ok(Outcome { floor_ns, figures, about }) => {
                floor = floor_ns[1];
                schedule.note_round(index, steady(floor_ns));
                if !about.is_empty() {
                    results.contestants.insert(entry.contestant, about);
                }
                results.rounds.push(Round { entry, at_seconds, floor_ns, figures });
            }
            Err(_) if is_interrupted() => {}
            Err(error) => {
                schedule.note_failure(index);
                results.failures.push((entry, format!("{error:#}")));
            }
        }
    }
    Ok(results)
}
