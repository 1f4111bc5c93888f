//! Unmodified tonic over Sidelane's byte streams. The service is gRPC's standard health check, and
//! any other generated one goes in the same two places.
//!
//! `cargo run --features tonic --example grpc [ADDRESS]`

use sidelane::stream::{AsyncListener, Connector};
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let listener = AsyncListener::bind(std::env::args().nth(1).unwrap_or("shm://grpc".into()))?;
    let address = listener.local_addr().clone();
    let (_reporter, service) = tonic_health::server::health_reporter();
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(listener));

    // The URI only names the server in each request. The connector decides where it goes.
    let endpoint = Endpoint::from_static("http://localhost");
    let channel = endpoint.connect_with_connector(Connector::new(address)).await?;
    let response = HealthClient::new(channel).check(HealthCheckRequest::default()).await?;
    println!("the server is {:?}", response.get_ref().status());
    Ok(())
}
