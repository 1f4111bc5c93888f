//! Progress on a terminal, and Ctrl-C.

use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::sync::{Arc, Mutex};

use rustix::process::kill_process_group;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use super::*;

/// A command in a process group of its own, with a terminal as its standard error.
pub struct OnTerminal {
    pub running: Running,
    shown: Arc<Mutex<Vec<u8>>>,
}

impl OnTerminal {
    /// Returns once it shows that it has measured something.
    pub fn measuring(arguments: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = openpt(flags).unwrap();
        unlockpt(&screen).unwrap();
        let mut command = command(arguments);
        command.env("TERM", "xterm").process_group(0).stdout(Stdio::piped());
        command.stderr(ioctl_tiocgptpeer(&screen, flags).unwrap());
        let this = Self { running: Running(command.spawn().unwrap()), shown: Arc::default() };
        let (shown, mut screen) = (this.shown.clone(), fs::File::from(screen));
        std::thread::spawn(move || {
            let mut bytes = [0; 1024];
            while let Ok(len @ 1..) = screen.read(&mut bytes) {
                shown.lock().unwrap().extend(&bytes[..len]);
            }
        });
        eventually("progress", || this.count(" measured") > this.count(" 0 measured"));
        this
    }

    fn count(&self, part: &str) -> usize {
        String::from_utf8_lossy(&self.shown.lock().unwrap()).matches(part).count()
    }

    /// A terminal sends it to the whole group.
    fn press_ctrl_c(&self) {
        kill_process_group(Pid::from_child(&self.running.0), Signal::INT).unwrap();
    }
}

mod shm {
    use super::*;

    #[test]
    fn ctrl_c_reports_and_keeps_what_was_measured() {
        for (run, place) in
            [("latency", ""), ("latency --rate 1k", ""), ("rate --size 8,9", "/runs/0")]
        {
            let directory = tempfile::tempdir().unwrap();
            let out = directory.path().display();
            let client =
                OnTerminal::measuring(&format!("bench {run} --duration 1h --json --out {out}"));
            client.press_ctrl_c();
            let (status, printed) = client.running.finish();
            let report = printed.pointer(place).unwrap();
            assert!(status.code() == Some(1) && report["interrupted"] == true, "{printed}");
            assert!(report["messages"].as_u64() > Some(0) && report["errors"] == 0, "{printed}");
            assert!(report["seconds"].as_f64() < Some(600.0), "{printed}");
            assert!(!report["warnings"].to_string().contains("silent"), "{printed}");
            let page = fs::read_to_string(directory.path().join("report.html")).unwrap();
            assert!(page.contains("interrupted"));
        }
    }

    #[test]
    fn a_silent_server_delays_one_ctrl_c_a_little_and_a_second_not_at_all() {
        let directory = tempfile::tempdir().unwrap();
        let (server, address) = Running::server(&format!("{} --idle sleep", address(&directory)));
        let run = format!("bench latency --connect {address} --idle sleep --duration 1h --json");
        let [patient, impatient] = [&run, &run].map(|run| OnTerminal::measuring(run));
        server.signal(Signal::STOP);
        patient.press_ctrl_c();
        let mut impatient = impatient;
        eventually("it ends", || {
            impatient.press_ctrl_c();
            impatient.running.0.try_wait().unwrap().is_some()
        });
        assert_eq!(impatient.running.finish().0.signal(), Some(Signal::INT.as_raw()));
        let (status, report) = patient.running.finish();
        assert!(status.code() == Some(1) && report["interrupted"] == true, "{report}");
        assert!(report["warnings"].to_string().contains("fell silent"), "{report}");
    }
}
