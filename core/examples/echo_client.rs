//! Sends a message and prints its echo. Run it as `echo_client shm://echo`.

use sidelane::{Config, Endpoint, Event};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("shm://echo".into());
    let mut endpoint = Endpoint::new(&Config::from_env()?)?;
    let server = endpoint.connect(address)?;
    endpoint.send(server, b"hello")?;
    let mut outcome = None;
    while outcome.is_none() {
        endpoint.wait(None);
        endpoint.poll(|endpoint, event| match event {
            Event::Message(message) => outcome = Some(Ok(endpoint.keep(message))),
            Event::Closed { reason, .. } => _ = outcome.get_or_insert(Err(reason.to_string())),
            _ => {}
        });
    }
    println!("{}", String::from_utf8_lossy(&outcome.unwrap()?));
    Ok(())
}
