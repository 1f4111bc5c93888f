//! Sends every message back. Run it as `echo_server shm://echo`.

use sidelane::{Config, Endpoint, Event};

fn main() -> sidelane::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://echo".into());
    let mut endpoint = Endpoint::new(&Config::from_env()?)?;
    println!("listening on {}", endpoint.listen(address)?.address());
    loop {
        endpoint.wait(None);
        endpoint.poll(|endpoint, event| match event {
            Event::Request(request) => drop(endpoint.accept(request)),
            // A client that sends faster than it takes its echoes is cut off.
            Event::Message(message) if endpoint.send(message.conn(), &message).is_err() => {
                endpoint.abort(message.conn());
            }
            _ => {}
        });
    }
}
