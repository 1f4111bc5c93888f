//! A key-value store with a worker for each shard. PUT is a call. GET is a one-sided read, for which
//! the server runs no code.
//!
//! `cargo run --example kv_store [ADDRESS]` starts the store, and a client of it.

mod client;
mod server;
mod table;

use sidelane::handle::Handle;
use sidelane::{Config, Idle, Policy, Runtime};

fn main() -> sidelane::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://kv-store".into());
    // So that it runs anywhere. A real store would name its cores, and spin.
    let config = Config::builder().idle(Idle::Sleep).pinning(Policy::Off).env();
    let store = Runtime::start(&config.clone().count(table::SHARDS).build()?, |_| {
        server::Shard::new().expect("there is memory for the table")
    })?;
    let address = store.listen(address)?.address().to_string();

    let client = client::Client::connect(&Handle::spawn(&config.build()?)?, &address)?;
    for (key, value) in [(1, "one"), (2, "two"), (1, "uno")] {
        client.put(key, value.as_bytes())?;
    }
    for key in 1..=3 {
        let value = client.get(key)?;
        println!("{key}: {}", String::from_utf8_lossy(value.as_deref().unwrap_or(b"nothing")));
    }
    drop(client);
    store.shutdown()
}
