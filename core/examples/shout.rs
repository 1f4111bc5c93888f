//! The README's example. Run it as `shout`, or as `shout serve ADDRESS` and `shout call ADDRESS`.

use std::time::Duration;

use sidelane::handle::{Blocking, Handle};
use sidelane::{Config, Context, Event, Handler, Runtime};

struct Shout;

impl Handler for Shout {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        match event {
            Event::Request(request) => drop(cx.accept(request)),
            Event::Call { responder, body, .. } => {
                drop(cx.respond(responder, &body.to_ascii_uppercase()))
            }
            _ => {}
        }
    }
}

fn serve(config: &Config, address: &str) -> sidelane::Result<Runtime> {
    let server = Runtime::start(config, |_| Shout)?;
    eprintln!("listening on {}", server.listen(address)?.address());
    Ok(server)
}

fn call(config: &Config, address: &str) -> sidelane::Result<()> {
    let timeout = Duration::from_secs(30);
    let connection = Handle::spawn(config)?.connect(address).wait(timeout)?;
    let response = connection.call(1, b"ping", timeout).wait(timeout)?;
    println!("{}", String::from_utf8_lossy(&response));
    Ok(())
}

fn main() -> sidelane::Result<()> {
    // Leave these settings out, and each worker spins on a core of its own.
    let config: Config = "[workers]\nidle = 'sleep'\npinning = 'off'".parse()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => serve(&config, address)?.join(),
        [role, address] if role == "call" => call(&config, address),
        _ => {
            let address = format!("shm://shout-{}", std::process::id());
            let server = serve(&config, &address)?;
            call(&config, &address).and(server.shutdown())
        }
    }
}
