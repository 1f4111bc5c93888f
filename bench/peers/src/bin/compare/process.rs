//! Child processes that have a deadline, and that end with this one however that ends.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal, waitid,
};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::TempDir;

const SHARED_MEMORY: &str = "/dev/shm";

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch_signals() -> Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// A running program. Dropping it kills it, with whatever it started.
pub struct Process {
    child: Child,
    name: String,
    deadline: Instant,
    unread: Vec<u8>,
    log: File,
}

impl Process {
    #[allow(unsafe_code)]
    pub fn start(command: &mut Command, patience: Duration) -> Result<Self> {
        let program = Path::new(command.get_program());
        let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let log = tempfile::tempfile()?;
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        // SAFETY: the hook makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child =
            command.process_group(0).spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { child, name, deadline: Instant::now() + patience, unread: Vec::new(), log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn write_line(&mut self) -> Result<()> {
        let input = self.child.stdin.as_mut().expect("it is piped");
        input.write_all(b"\n").map_err(|_| self.failure())
    }

    pub fn read_line(&mut self) -> Result<String> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return Ok(String::from_utf8_lossy(&line).trim().to_owned());
            }
            if !self.read_more()? {
                return Err(self.failure());
            }
        }
    }

    /// Waits for its end. Gives the rest of its output, and whether it succeeded.
    pub fn finish(&mut self) -> Result<(String, bool)> {
        while self.read_more()? {}
        loop {
            if let Some(is_success) = self.outcome()? {
                return Ok((String::from_utf8_lossy(&self.unread).into_owned(), is_success));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// The output of a program that must succeed.
    pub fn output(&mut self) -> Result<String> {
        let (output, is_success) = self.finish()?;
        if is_success { Ok(output) } else { Err(self.failure()) }
    }

    /// Whether it succeeded, once it has ended. It is not reaped, so its id stays its own.
    pub fn outcome(&self) -> Result<Option<bool>> {
        self.time_left()?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options)?;
        Ok(status.map(|status| status.exit_status() == Some(0)))
    }

    pub fn interrupt(&self) -> Result<()> {
        Ok(kill_process_group(Pid::from_child(&self.child), Signal::INT)?)
    }

    /// Waits for something that it does, as long as it runs.
    pub fn wait_until(&mut self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        while !is_done() {
            if self.outcome()?.is_some() {
                return Err(self.failure());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// An error with the last of what it logged.
    pub fn failure(&mut self) -> anyhow::Error {
        let mut log = String::new();
        let _ = self.log.rewind().and_then(|()| self.log.read_to_string(&mut log));
        if log.trim().is_empty() {
            log = String::from_utf8_lossy(&self.unread).into_owned();
        }
        let lines = log.lines().map(str::trim);
        let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !is_advice(line)).collect();
        anyhow!("{} failed: {}", self.name, lines[lines.len().saturating_sub(2)..].join(" "))
    }

    fn time_left(&self) -> Result<Duration> {
        ensure!(!is_interrupted(), "interrupted");
        let left = self.deadline.checked_duration_since(Instant::now());
        left.with_context(|| format!("{} did not finish in time", self.name))
    }

    /// Sleeps until there is output, so as not to disturb a round. False at the output's end.
    fn read_more(&mut self) -> Result<bool> {
        let timeout = self.time_left()?.try_into()?;
        let output = self.child.stdout.as_mut().expect("it is piped");
        if poll(&mut [PollFd::new(output, PollFlags::IN)], Some(&timeout)) != Ok(1) {
            return Ok(true);
        }
        let mut bytes = [0; 4096];
        let len = output.read(&mut bytes)?;
        self.unread.extend(&bytes[..len]);
        Ok(len > 0)
    }
}

fn is_advice(line: &str) -> bool {
    ["note: ", "Usage: ", "For more information"].iter().any(|start| line.starts_with(start))
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

/// The output of a program that takes no time to speak of.
pub fn output_of(command: &mut Command) -> Result<String> {
    Process::start(command, Duration::from_secs(60))?.output()
}

/// A private directory in memory. Dropping it also removes files beside it that share its name.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("sidelane-compare-").rand_bytes(10);
        builder.permissions(fs::Permissions::from_mode(0o700));
        Ok(Self(builder.tempdir_in(SHARED_MEMORY)?))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let prefix = self.path().as_os_str().as_encoded_bytes();
        for path in fs::read_dir(SHARED_MEMORY).into_iter().flatten().flatten().map(|e| e.path()) {
            if path.as_os_str().as_encoded_bytes().starts_with(prefix) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, milliseconds: u64) -> Process {
        let patience = Duration::from_millis(milliseconds);
        Process::start(Command::new("sh").args(["-c", script]), patience).unwrap()
    }

    #[test]
    fn a_silent_child_is_given_up_on_and_killed() {
        let mut process = shell("sleep 60", 50);
        let entry = format!("/proc/{}", process.id());
        assert_eq!(process.output().unwrap_err().to_string(), "sh did not finish in time");
        drop(process);
        assert!(!Path::new(&entry).exists());
    }

    #[test]
    fn a_failure_carries_what_the_child_said() {
        let mut process = shell("echo ready; echo no room >&2; exit 1", 10_000);
        assert_eq!(process.read_line().unwrap(), "ready");
        assert_eq!(process.output().unwrap_err().to_string(), "sh failed: no room");
    }
}
