//! A typed service and its client, with a deadline, a stream, reconnection and a clean shutdown.
//! `cargo run --features tokio,typed --example shop serve shm://shop`, and the same with `buy`.

use std::time::Duration;

use sidelane::handle::{Connection, Handle};
use sidelane::typed::{BoxError, Failure, Method, Server, StreamMethod};
use sidelane::{CallError, Config, ConnectOptions, ListenOptions};
use tokio::signal::unix::{SignalKind, signal};

const PRICE: Method<String, u32> = Method::new("shop.price");
const HAGGLE: StreamMethod<u32, u32> = StreamMethod::new("shop.haggle");
const PATIENCE: Duration = Duration::from_secs(60);

async fn serve(handle: Handle, address: &str) -> Result<(), BoxError> {
    let server = Server::new()
        .method(PRICE, async |item, _| match item.as_str() {
            "tea" => Ok(350),
            _ => Err(Failure::new(404, "we sell only tea")),
        })
        .stream(HAGGLE, async |price, offers, _| {
            for discount in [10, 20, 25] {
                offers.send(&price.saturating_sub(discount)).await?;
            }
            Ok(())
        });
    let mut terminate = signal(SignalKind::terminate())?;
    let acceptor = handle.listen_with(address, &ListenOptions::new().wait_for_address(PATIENCE))?;
    println!("listening on {}", acceptor.address());
    let serving = tokio::spawn(server.serve(acceptor));
    terminate.recv().await;
    handle.drain(PATIENCE).await?;
    Ok(serving.await??)
}

async fn buy(shop: &Connection) -> Result<u32, CallError> {
    let mut price = shop.call_typed(PRICE, &"tea".into(), PATIENCE).await?;
    let offers = shop.stream_typed(HAGGLE, &price, PATIENCE).await?;
    while let Some(offer) = offers.recv().await? {
        price = offer;
    }
    Ok(price)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let handle = Handle::on_tokio(&Config::from_env()?)?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => serve(handle, address).await,
        [role, address] if role == "buy" => {
            let shop = handle.connect_with(address, &ConnectOptions::new().reconnect()).await?;
            loop {
                println!("{:?}", buy(&shop).await);
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        _ => Err("usage: shop serve|buy ADDRESS".into()),
    }
}
