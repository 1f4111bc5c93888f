//! An exchange: traders send orders through a gateway to a venue, and the gateway publishes the fills.
//! Any of them can be killed, and SIGTERM replaces a server without losing an order.
//!
//! ```sh
//! cargo run --example exchange venue shm://venue
//! cargo run --example exchange gateway shm://orders shm://venue
//! cargo run --example exchange trader shm://orders
//! ```

mod gateway;
mod trader;
mod venue;

use std::error::Error;
use std::time::Duration;

use gateway::Gateway;
use sidelane::{Config, Handler, ListenOptions, Runtime, WorkerReport};
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;
use venue::Venue;

/// For an order, and for a server to make way for its successor.
const PATIENCE: Duration = Duration::from_secs(60);

fn serve<H: Handler + 'static>(
    address: &str,
    build: impl Fn(&WorkerReport) -> H + Send + Sync + 'static,
) -> Result<(), Box<dyn Error>> {
    let mut signals = Signals::new([SIGTERM])?;
    let runtime = Runtime::start(&Config::from_env()?, build)?;
    let listener =
        runtime.listen_with(address, &ListenOptions::new().wait_for_address(PATIENCE))?;
    println!("listening on {}", listener.address());
    signals.forever().next();
    Ok(runtime.drain(PATIENCE)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [role, address] if role == "venue" => serve(address, |_| Venue),
        [role, address, venue] if role == "gateway" => {
            let venue = venue.clone();
            serve(address, move |_| Gateway::new(&venue))
        }
        [role, gateway] if role == "trader" => Ok(trader::trade(gateway, PATIENCE)?),
        _ => Err("usage: exchange venue ADDRESS | gateway ADDRESS VENUE | trader GATEWAY".into()),
    }
}
