//! Unmodified tonic over byte streams, with the generated code of gRPC's health check.

use sidelane::stream::{AsyncListener, ConnectInfo, Connector};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tonic::service::InterceptorLayer;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, Request};
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::server::health_reporter;

use crate::examples::output_of;
use crate::harness::*;

tests! {
    STREAMS: the_example_runs,
        calls_and_streams_cross_and_the_server_shuts_down,
        a_channel_outlives_its_killed_server;
}

fn run(test: impl Future<Output = ()>) {
    Runtime::new().unwrap().block_on(async { tokio::time::timeout(DEADLINE, test).await.unwrap() });
}

fn client(address: impl AsRef<str>) -> HealthClient<Channel> {
    let connector = Connector::with_config(address, &config("stream.buffer=16KiB"));
    let endpoint = Endpoint::from_static("http://localhost");
    HealthClient::new(endpoint.connect_with_connector_lazy(connector))
}

fn about(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.to_owned() }
}

fn the_example_runs(net: &Net) {
    assert_eq!(output_of("grpc", net), "the server is Serving\n");
}

fn calls_and_streams_cross_and_the_server_shuts_down(net: &Net) {
    run(async {
        let listener = AsyncListener::bind(net.address()).unwrap();
        let (address, (reporter, service)) = (listener.local_addr().clone(), health_reporter());
        let mut client = client(&address);
        let check_address = move |request: Request<()>| {
            assert_eq!(request.extensions().get::<ConnectInfo>().unwrap().local_addr, address);
            Ok(request)
        };
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let server = Server::builder()
            .layer(InterceptorLayer::new(check_address))
            .add_service(service)
            .serve_with_incoming_shutdown(listener, async { stopped.await.unwrap() });
        let server = tokio::spawn(server);

        // Together, these are far more than a stream's buffer and HTTP/2's window.
        let mut calls = JoinSet::new();
        for n in 0..8 {
            let (name, mut client) = (n.to_string().repeat(300 * KIB), client.clone());
            reporter.set_service_status(&name, Serving).await;
            calls.spawn(async move { client.check(about(&name)).await.unwrap() });
        }
        for response in calls.join_all().await {
            assert_eq!(response.get_ref().status(), Serving.into());
        }
        assert_eq!(client.check(about("unheard of")).await.unwrap_err().code(), Code::NotFound);

        let mut changes = client.watch(about("")).await.unwrap().into_inner();
        for (now, next) in [(Serving, NotServing), (NotServing, Serving), (Serving, Serving)] {
            assert_eq!(changes.message().await.unwrap().unwrap().status(), now.into());
            reporter.set_service_status("", next).await;
        }
        drop(changes);
        stop.send(()).unwrap();
        server.await.unwrap().unwrap();
    });
}

fn start_server(address: &str) -> (Process, String) {
    let mut server = Process::client(address, "", |node| {
        Runtime::new().unwrap().block_on(async {
            let listener = AsyncListener::bind(&node.address).unwrap();
            let (_reporter, service) = health_reporter();
            say(listener.local_addr());
            Server::builder().add_service(service).serve_with_incoming(listener).await.unwrap();
        });
    });
    let address = server.hear();
    (server, address)
}

fn a_channel_outlives_its_killed_server(net: &Net) {
    let (server, address) = start_server(&net.address());
    run(async {
        let mut client = client(&address);
        let mut changes = client.watch(about("")).await.unwrap().into_inner();
        changes.message().await.unwrap().unwrap();
        drop(server);
        changes.message().await.unwrap_err();

        let _successor = start_server(&address);
        // tonic may spend a call on learning that its connection has gone.
        while client.check(about("")).await.is_err() {}
    });
}
