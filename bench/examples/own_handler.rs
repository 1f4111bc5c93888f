//! Measures a service of your own at a fixed rate, with the reports that `sidelane bench` gives.
//!
//! `cargo run --release -p sidelane-bench --example own_handler -- DIR`

use std::error::Error;
use std::path::Path;
use std::sync::Mutex;

use sidelane::{Config, ConnId, Context, Event, Handler, Idle, Runtime};
use sidelane_bench::{Length, OpenLoop, OutDir, Recorder, Results};

/// The service under test. It answers with the request, whose bytes are its number.
struct Service;

impl Handler for Service {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Message(ask) if cx.send(ask.conn(), &ask).is_err() => cx.abort(ask.conn()),
            _ => {}
        }
    }
}

struct Load {
    open_loop: OpenLoop,
    idle: Idle,
    address: String,
    conn: Option<ConnId>,
}

impl Handler for Load {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        cx.connect(&self.address).map(drop)
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Connected { conn, .. } => {
                self.conn = Some(conn);
                self.open_loop.start(cx, self.idle).expect("the host has a timer to give");
            }
            Event::Message(answer) => match answer.first_chunk() {
                Some(number) => self.open_loop.complete(u64::from_le_bytes(*number)),
                None => cx.abort(answer.conn()),
            },
            Event::Closed { .. } => cx.stop(),
            _ => {}
        }
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> usize {
        let Some(conn) = self.conn else { return 0 };
        let work = self.open_loop.turn(|number| cx.send(conn, &number.to_le_bytes()).is_ok());
        if self.open_loop.is_over() {
            cx.stop();
        }
        work
    }
}

pub(crate) fn measure(directory: &Path) -> Result<Results, Box<dyn Error>> {
    let out = OutDir::prepare(directory)?;
    let config: Config = "workers.idle = 'adaptive'".parse()?;
    let address = format!("shm://own-handler-{}", std::process::id());
    let service = Runtime::start(&config, |_| Service)?;
    service.listen(&address)?;

    let (recorder, collector) = Recorder::new();
    // The one worker takes the loop, and drops it when it stops. That ends the measurement.
    let open_loop = Mutex::new(Some(OpenLoop::new(recorder, 1000.0, Length::Count(1000))?));
    let load = Runtime::start(&config, move |worker| {
        let open_loop = open_loop.lock().unwrap().take().expect("there is one worker");
        Load { open_loop, idle: worker.idle, address: address.clone(), conn: None }
    })?;

    sidelane::polling::avoid_pinned_cores();
    let mut report = collector.report("echo", "shm", 8);
    report.client = Some((&load.workers()[0]).into());
    report.server = Some((&service.workers()[0]).into());
    let results = Results::new(&config, vec![report]);
    out.write(&results)?;
    Ok(results)
}

fn main() -> Result<(), Box<dyn Error>> {
    let results = measure(std::env::args_os().nth(1).ok_or("name a directory")?.as_ref())?;
    print!("{results}");
    results.runs[0].fault().map_or(Ok(()), |fault| Err(fault.into()))
}
