//! One role of an example, run as its reader would run it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use rustix::process::{Pid, Signal};

use crate::examples::{Running, program};
use crate::harness::{DEADLINE, certificates, eventually, resources};

/// A small pool, workers that leave the cores to others, and deadlines for a slow guest.
const SETTINGS: [(&str, &str); 7] = [
    ("SIDELANE_POOL_SIZE", "8MiB"),
    ("SIDELANE_WORKERS_IDLE", "sleep"),
    ("SIDELANE_WORKERS_PINNING", "off"),
    ("SIDELANE_TIMEOUTS_ACCEPT", "60s"),
    ("SIDELANE_TIMEOUTS_CONNECT", "60s"),
    ("SIDELANE_TIMEOUTS_CLOSE", "60s"),
    ("SIDELANE_TIMEOUTS_OPERATION", "80s"),
];

const LISTENING: &str = "listening on";

/// An example's process, which is killed on drop. Its standard error is the test's.
pub struct Role {
    /// The example's name, and its arguments.
    words: Vec<String>,
    process: Running,
    lines: Receiver<String>,
}

impl Role {
    /// Starts an example that reads its settings from `SIDELANE_*` variables.
    pub fn start(example: &str, arguments: &[&str]) -> Self {
        Self::spawn([example].iter().chain(arguments).map(ToString::to_string).collect())
    }

    /// The same for a server, and waits until it listens.
    pub fn serve(example: &str, arguments: &[&str]) -> Self {
        let mut server = Self::start(example, arguments);
        server.expect(LISTENING);
        server
    }

    fn spawn(words: Vec<String>) -> Self {
        let mut command = Command::new(program(&words[0]));
        command.args(&words[1..]).envs(SETTINGS).envs(certificates::common_variables());
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let (sender, lines) = mpsc::channel();
        // Read all the time, so that a full pipe never stops the process.
        std::thread::spawn(move || output.for_each(|line| drop(sender.send(line))));
        Self { words, process: Running(child), lines }
    }

    /// Its next line, or `None` once it has ended.
    #[track_caller]
    pub fn line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(DEADLINE) {
            Err(RecvTimeoutError::Timeout) => panic!("{self} says nothing more"),
            line => line.ok(),
        }
    }

    /// Its next lines, up to and with the first that `is_last`.
    #[track_caller]
    fn lines_until(&mut self, mut is_last: impl FnMut(&str) -> bool) -> Vec<String> {
        let (start, mut lines) = (Instant::now(), Vec::<String>::new());
        while !lines.last().is_some_and(|line| is_last(line)) {
            let Some(line) = self.line().filter(|_| start.elapsed() < DEADLINE) else {
                let last = &lines[lines.len().saturating_sub(5)..];
                panic!("{self} never gave the awaited line; its last were {last:?}");
            };
            lines.push(line);
        }
        lines
    }

    /// Passes over its lines until one has `text`, and gives that.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.lines_until(|line| line.contains(text)).pop().unwrap()
    }

    /// The lines that it has written, and further ones until `count` of those were `wanted`.
    #[track_caller]
    pub fn fresh_lines(&mut self, mut count: usize, wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let mut lines = Vec::from_iter(self.lines.try_iter());
        lines.extend(self.lines_until(|line| {
            count -= usize::from(wanted(line));
            count == 0
        }));
        lines
    }

    /// Sends it SIGTERM, and waits until it has ended with success.
    #[track_caller]
    pub fn terminate(mut self) {
        self.signal(Signal::TERM);
        eventually(&format!("{self} ends"), || self.process.0.try_wait().unwrap().is_some());
        let status = self.process.0.wait().unwrap();
        assert!(status.success(), "{self} ended with {status}");
    }

    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.process.0.wait().unwrap();
    }

    /// Starts a server again with the same arguments, after a [kill](Self::kill).
    pub fn restart(&mut self) {
        *self = Self::spawn(self.words.clone());
        self.expect(LISTENING);
    }

    /// Starts a successor, which must wait for the address, and then [terminates](Self::terminate)
    /// the old process. From then on this is the successor.
    #[track_caller]
    pub fn upgrade(&mut self) {
        let old = std::mem::replace(self, Self::spawn(self.words.clone()));
        eventually("the successor has its pool", || {
            self.assert_running();
            resources(self.process.0.id()).1 > 0
        });
        old.terminate();
        self.expect(LISTENING);
    }

    #[track_caller]
    fn signal(&mut self, signal: Signal) {
        self.assert_running();
        rustix::process::kill_process(Pid::from_child(&self.process.0), signal).unwrap();
    }

    #[track_caller]
    fn assert_running(&mut self) {
        assert_eq!(self.process.0.try_wait().unwrap(), None, "{self} has ended by itself");
    }
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`{}`", self.words.join(" "))
    }
}
