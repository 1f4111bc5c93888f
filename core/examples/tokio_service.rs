//! A Tokio service that answers calls, and serves its counters over HTTP at `/metrics`.
//!
//! `cargo run --features tokio --example tokio_service [ADDRESS [HTTP_ADDRESS]]`

use std::error::Error;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use sidelane::Config;
use sidelane::handle::{Acceptor, Connection, Handle};
use tokio::net::TcpListener;

const SHOUT: u32 = 1;
const NO_SUCH_METHOD: u32 = 404;

async fn accept(acceptor: Acceptor) {
    while let Ok(connection) = acceptor.accept().await {
        tokio::spawn(serve(connection));
    }
}

async fn serve(connection: Connection) -> sidelane::Result<()> {
    while let Some(call) = connection.next_call().await? {
        match call.method() {
            SHOUT => call.respond(&call.to_ascii_uppercase()).await?,
            _ => call.fail(NO_SUCH_METHOD, "the only method is 1"),
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let argument = |at, default: &str| std::env::args().nth(at).unwrap_or(default.to_owned());
    let handle = Handle::on_tokio(&Config::from_env()?)?;
    let acceptor = handle.listen(argument(1, "shm://shout"))?;
    let address = acceptor.address().clone();
    tokio::spawn(accept(acceptor));

    // A client is as short. This one is here so that the counters have something to show.
    let connection = handle.connect(&address).await?;
    let response = connection.call(SHOUT, b"hello", Duration::from_secs(30)).await?;
    println!("{address} answers {}", String::from_utf8_lossy(&response));

    let stats = handle.stats();
    let routes =
        Router::new().route("/metrics", get(async move || stats.snapshot().to_prometheus()));
    let listener = TcpListener::bind(argument(2, "127.0.0.1:8080")).await?;
    println!("counters are at http://{}/metrics", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}
