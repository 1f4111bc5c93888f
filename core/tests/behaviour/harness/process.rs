//! Peer processes: this program again, running a function of the test's.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::sync::{LazyLock, Mutex, mpsc};

use rustix::process::{Pid, Signal};
use sidelane::Transport;

use super::{DEADLINE, Node, certificates, eventually};

const AGENT_PORT: u16 = 7400;

pub type Script = fn(&mut Node);

/// The distance between two functions is the same in every process of one program.
fn origin() -> usize {
    (take_role as fn()) as usize
}

/// In a peer process, tells the test something.
pub fn say(what: impl Display) {
    println!("{what}");
}

/// Has a peer process say each line that the library logs as a warning.
pub fn say_warnings() {
    let warnings = tracing_subscriber::filter::LevelFilter::WARN;
    tracing_subscriber::fmt().with_ansi(false).with_max_level(warnings).init();
    say("logging");
}

/// Lines from the test. A peer ends when the test has gone, whatever it is doing.
static LINES: LazyLock<Mutex<mpsc::Receiver<String>>> = LazyLock::new(|| {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).for_each(|line| sender.send(line).unwrap());
        // SAFETY: it ends the process without running anything.
        unsafe { libc::_exit(3) };
    });
    Mutex::new(lines)
});

/// In a peer process, blocks until the test says something. Its endpoint is not polled meanwhile.
pub fn hear() -> String {
    LINES.lock().unwrap().recv().unwrap()
}

/// Does not return in a peer or an agent.
pub(super) fn take_role() {
    match std::env::args().nth(1).as_deref() {
        Some("peer") => run_peer(),
        Some("agent") => {
            for stream in TcpListener::bind((super::Net::ip(), AGENT_PORT)).unwrap().incoming() {
                let mut peer = spawn(&[], stream.unwrap().into());
                std::thread::spawn(move || peer.wait());
            }
        }
        _ => return,
    }
    std::process::exit(0);
}

fn run_peer() {
    certificates::set_common_settings(&hear());
    let (script, settings, address, role) = (hear(), hear(), hear(), hear());
    let script =
        std::ptr::with_exposed_provenance::<()>(origin().wrapping_add(script.parse().unwrap()));
    // SAFETY: the test, which is this same program, took the distance from a `Script`.
    let script = unsafe { std::mem::transmute::<*const (), Script>(script) };
    let mut node = Node::new(&settings);
    node.address = if role == "server" {
        node.listen(&address).unwrap().address().to_string()
    } else {
        address
    };
    say(&node.address);
    script(&mut node);
    drop(node);
    say("finished");
}

fn spawn(wrapper: &[&str], line: OwnedFd) -> Child {
    let (program, emulator) =
        (std::env::current_exe().unwrap(), std::env::var("SIDELANE_TEST_EMULATOR").ok());
    let mut words = wrapper
        .iter()
        .copied()
        .chain(emulator.as_deref())
        .chain([program.to_str().unwrap(), "peer"]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(line.try_clone().unwrap()).stdout(line).spawn().unwrap()
}

trait Line: Read + Write {}
impl<T: Read + Write> Line for T {}

/// Killed on drop.
pub struct Process {
    child: Option<Child>,
    line: BufReader<Box<dyn Line>>,
    pub address: String,
}

impl Process {
    /// Listens at `address`, and runs `script`.
    pub fn server(address: &str, settings: &str, script: Script) -> Self {
        Self::wrapped(&[], "server", address, settings, script)
    }

    /// Runs `script`, which finds `address` in its node.
    pub fn client(address: &str, settings: &str, script: Script) -> Self {
        Self::wrapped(&[], "client", address, settings, script)
    }

    /// Under a command such as `unshare`.
    pub fn wrapped(
        wrapper: &[&str],
        role: &str,
        address: &str,
        settings: &str,
        script: Script,
    ) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(DEADLINE)).unwrap();
        Self::brief(
            Some(spawn(wrapper, theirs.into())),
            Box::new(ours),
            [settings, address, role],
            script,
        )
    }

    /// A server on the other host.
    pub fn remote(settings: &str, script: Script) -> Self {
        Self::remote_over(Transport::Rdma, settings, script)
    }

    pub fn remote_over(transport: Transport, settings: &str, script: Script) -> Self {
        let host = std::env::var("SIDELANE_TEST_REMOTE")
            .expect("SIDELANE_TEST_REMOTE names the other host");
        let mut stream = None;
        eventually("the other host's agent answers", || {
            stream = TcpStream::connect((host.as_str(), AGENT_PORT)).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        Self::brief(
            None,
            Box::new(stream),
            [settings, &format!("{transport}://{host}:0"), "server"],
            script,
        )
    }

    fn brief(child: Option<Child>, line: Box<dyn Line>, orders: [&str; 3], script: Script) -> Self {
        let mut process = Self { child, line: BufReader::new(line), address: String::new() };
        process.say(certificates::common_settings());
        process.say((script as usize).wrapping_sub(origin()));
        orders.into_iter().for_each(|order| process.say(order));
        process.address = process.hear();
        process
    }

    pub fn say(&mut self, what: impl Display) {
        self.line.get_mut().write_all(format!("{what}\n").as_bytes()).unwrap();
    }

    /// `None` once it has ended.
    #[track_caller]
    pub fn try_hear(&mut self) -> Option<String> {
        let mut line = String::new();
        match self.line.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => None,
            outcome => {
                (outcome.unwrap() > 0 && line.ends_with('\n')).then(|| line.trim_end().to_owned())
            }
        }
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        let Some(line) = self.try_hear() else {
            panic!("the peer ended: {:?}", self.child.as_mut().map(Child::wait))
        };
        line
    }

    /// Waits for its script to end with every assertion met.
    #[track_caller]
    pub fn finish(mut self) {
        assert_eq!(self.hear(), "finished");
    }

    pub fn wait(&mut self) -> ExitStatus {
        let child = self.child.as_mut().unwrap();
        eventually("the peer ends", || child.try_wait().unwrap().is_some());
        child.wait().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(self.child.as_ref().unwrap()), signal)
            .unwrap();
    }

    /// Kills it, and checks that it was still alive.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        assert_eq!(
            std::os::unix::process::ExitStatusExt::signal(&self.wait()),
            Some(libc::SIGKILL)
        );
    }

    /// Stops it, and waits until the kernel says that every thread has.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        eventually("the peer stops", || {
            let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
            threads.all(|thread| {
                std::fs::read_to_string(thread.unwrap().path().join("stat"))
                    .is_ok_and(|stat| stat.contains(") T "))
            })
        });
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = (child.kill(), child.wait());
        }
    }
}
