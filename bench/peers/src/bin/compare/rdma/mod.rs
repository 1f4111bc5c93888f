//! The comparison on verbs: times beside perftest's, and counts that hold on any device.

mod callgrind;
mod counts;
mod perftest;
mod runs;
mod watch;

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use self::perftest::Test;
use self::runs::Device;
use crate::contestant::Contestant;
use crate::host::Host;
use crate::memory::Reading;
use crate::options::Options;
use crate::placement::median;
use crate::process::{is_interrupted, output_of};
use crate::table::{self, Bound, Check};
use crate::work::Group;

const DEFAULT_ROUNDS: u64 = 15;

#[derive(Serialize)]
struct Round {
    test: Test,
    contestant: Contestant,
    settings: String,
    /// Nanoseconds, or bytes a second.
    figure: Reading,
}

/// Something that is counted for Sidelane alone.
#[derive(Serialize)]
struct Count {
    title: &'static str,
    unit: &'static str,
    most: Option<f64>,
    least: Option<f64>,
    figure: Reading,
}

impl Count {
    fn new(
        title: &'static str,
        unit: &'static str,
        target: Option<Bound>,
        figure: Reading,
    ) -> Self {
        let (most, least) = match target {
            Some(Bound::AtMost(most)) => (Some(most), None),
            Some(Bound::AtLeast(least)) => (None, Some(least)),
            _ => (None, None),
        };
        Self { title, unit, most, least, figure }
    }
}

#[derive(Default, Serialize)]
pub struct Results {
    notes: Vec<String>,
    rounds: Vec<Round>,
    counts: Vec<Count>,
}

pub fn measure(options: &Options, host: &Host) -> Result<Results> {
    let address = std::env::var("SIDELANE_TEST_IP")
        .context("set SIDELANE_TEST_IP to the address of this host's RDMA device")?;
    let device = Device::new(host, address);
    let mut results = Results { notes: notes(host), ..Results::default() };
    results.race(options, &device);
    if options.enters(Contestant::Sidelane) {
        results.counts = counts::measure(options, &device);
    }
    Ok(results)
}

fn notes(host: &Host) -> Vec<String> {
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let is_software = |path: &Path| path.join("parent").exists();
    let is_card = devices.into_iter().any(|device| !is_software(&device.path()));
    let mut version = std::process::Command::new("sh");
    let version =
        output_of(version.args(["-c", "ib_send_lat --version; true"])).unwrap_or_default();
    vec![
        format!("{}. Both sides are on this host.", host.describe()),
        match is_card {
            true => "This host has an RDMA card.",
            false => {
                "**These times are not a card's.** The device is software, and in the guest its \
                 CPUs are emulated too. Only the counts carry over."
            }
        }
        .to_owned(),
        format!(
            "perftest ({}) neither writes nor reads the payload. Its halves of a round trip are \
             doubled. Sidelane writes and checks 32 B whole, and stamps 64 KiB.",
            version.trim().to_lowercase().replace(':', "")
        ),
        "A ratio is the median of the ratios of neighbouring rounds, since a guest's speed can double \
         from one second to the next."
            .to_owned(),
        "Posts and signalled requests are those of both sides, counted in calls to the provider."
            .to_owned(),
        "Instructions are callgrind's for the `sidelane` program's own code on its \
         worker, the benchmark's writing and checking included. A poll waits inside the provider until it has a \
         completion, so waiting adds nothing. The empty polls that remain are included."
            .to_owned(),
    ]
}

impl Results {
    fn race(&mut self, options: &Options, device: &Device<'_>) {
        let group = |test| if test == Test::Bandwidth { Group::Large } else { Group::RoundTrip };
        let mut entries = Vec::new();
        for test in Test::ALL.into_iter().filter(|&test| options.includes(group(test))) {
            for (contestant, own) in [
                (Contestant::Perftest, test.settings()),
                (Contestant::Sidelane, vec![String::new()]),
            ] {
                let settings = options.settings_of(contestant, own).into_iter();
                let settings = settings.filter(|_| options.enters(contestant));
                entries.extend(settings.map(|settings| (test, contestant, settings)));
            }
        }
        let start = std::time::Instant::now();
        for pass in 1..=options.rounds.unwrap_or(DEFAULT_ROUNDS) {
            if entries.is_empty() || options.time.is_some_and(|s| start.elapsed().as_secs() >= s) {
                return;
            }
            eprintln!("compare: round {pass}");
            for (test, contestant, settings) in entries.iter().cloned() {
                let figure = match contestant {
                    Contestant::Sidelane => device.time(test, &settings),
                    _ => perftest::run(device, test, &settings),
                };
                if is_interrupted() {
                    return;
                }
                let figure = figure.map_err(|error| format!("{error:#}"));
                self.rounds.push(Round { test, contestant, settings, figure });
            }
            entries.reverse();
        }
    }

    /// The contestant's figure in each pass, with the settings whose median is best.
    fn best(&self, test: Test, contestant: Contestant) -> Vec<Option<f64>> {
        let own = self.rounds.iter().filter(|one| (one.test, one.contestant) == (test, contestant));
        let with_settings_of = |round: &Round| {
            let alike = own.clone().filter(|other| other.settings == round.settings);
            let figures = Vec::from_iter(alike.map(|other| other.figure.clone().ok()));
            let middle = median(figures.iter().flatten().copied())?;
            Some((if test == Test::Bandwidth { -middle } else { middle }, figures))
        };
        let costs = own.clone().filter_map(with_settings_of);
        costs.min_by(|one, other| one.0.total_cmp(&other.0)).map(|best| best.1).unwrap_or_default()
    }

    fn race_row(&self, test: Test) -> Vec<String> {
        let contestants = [Contestant::Sidelane, Contestant::Perftest];
        let figures = contestants.map(|contestant| self.best(test, contestant));
        let [own, other] = figures.each_ref().map(|figures| {
            match (median(figures.iter().flatten().copied()), test) {
                (None, _) => "missing".to_owned(),
                (Some(bytes), Test::Bandwidth) => format!("{}/s", table::mebibytes(bytes)),
                (Some(time), _) => table::time(time),
            }
        });
        let bound = if test == Test::Bandwidth { Bound::AtLeast(0.9) } else { Bound::AtMost(1.1) };
        let pairs = figures[0].iter().zip(&figures[1]);
        let ratio = median(pairs.filter_map(|(own, other)| Some((*own)? / (*other)?)));
        let counts = figures.iter().map(|figures| figures.iter().flatten().count());
        let rounds = table::count_range(counts.filter(|count| *count > 0));
        let check = Check::ratio(bound, "perftest", ratio);
        vec![test.title().to_owned(), own, other, rounds, check.to_string()]
    }

    pub fn table(&self) -> String {
        let heading = ["Work on verbs", "Sidelane", "perftest", "Rounds", "Target"];
        let mut rows = vec![heading.map(str::to_owned).into()];
        let raced =
            Test::ALL.into_iter().filter(|&test| self.rounds.iter().any(|r| r.test == test));
        rows.extend(raced.map(|test| self.race_row(test)));
        for Count { title, unit, most, least, figure } in &self.counts {
            let bound = most.map(Bound::AtMost).or(least.map(Bound::AtLeast));
            let check = bound.map(|bound| Check::new(bound, unit, figure.clone().ok()));
            let (shown, target) = match figure {
                Ok(figure) => (table::number(*figure) + unit, check.map(|check| check.to_string())),
                Err(why) => ("missing".to_owned(), Some(why.clone())),
            };
            let blank = String::new;
            rows.push(vec![title.to_string(), shown, blank(), blank(), target.unwrap_or_default()]);
        }
        let mut notes = self.notes.clone();
        for round in &self.rounds {
            let Err(why) = &round.figure else { continue };
            let note = format!("**{} is missing from a round**: {why}", round.contestant.name());
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        let notes: String = notes.iter().map(|note| format!("- {note}\n")).collect();
        format!("{}\n{notes}", table::markdown(&rows))
    }
}
