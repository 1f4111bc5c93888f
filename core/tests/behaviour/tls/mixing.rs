//! An endpoint's plain text is kept from peers that can read its pool.

use sidelane::{CloseReason, ConnectOptions, Transport};

use super::expect_parts;
use crate::harness::*;

tests! {
    TLS: same_host_peers_that_are_not_trusted_do_not_mix_with_tls,
        what_is_sent_before_the_handshake_is_kept_apart_too,
        peers_that_could_read_the_key_or_cannot_read_the_pool_do_mix;
    GUEST_SHM: another_user_does_not_mix_with_tls;
    RDMA: peers_that_read_the_pool_do_not_mix_with_tls;
}

/// An echo server at `net`'s transport and at TLS, and those two addresses.
fn serve_both(net: &Net, tls: &Net, settings: &str) -> (Process, [String; 2]) {
    let mut server = net.server(settings, |server| {
        say(server.listen(hear()).unwrap().address());
        server.echo();
    });
    server.say(tls.address());
    let addresses = [server.address.clone(), server.hear()];
    (server, addresses)
}

/// Whichever kind comes first, the other is refused, by a server and by a client.
fn expect_apart(net: &Net, tls: &Net, settings: &str) {
    for (first, second) in [(0, 1), (1, 0)] {
        let (_server, addresses) = serve_both(net, tls, settings);
        let [mut early, mut late] = [(); 2].map(|()| Node::new(""));
        let conn = early.dial(&addresses[first]);
        early.round_trip(conn, b"admitted");
        expect_parts(late.refusal(&addresses[second]), &["not taking", "tls.share_pool"]);
        early.close(conn);
        early.closed(conn);
        if net.is_rdma() && first == 0 {
            let patient = ConnectOptions::new().wait_for_listener(DEADLINE);
            let conn = late.connect_with(&addresses[second], &patient).unwrap();
            late.established(conn);
        } else {
            // A mapping stays, and so does the text in freed buffers.
            expect_parts(late.refusal(&addresses[second]), &["tls.share_pool"]);
        }

        let (_server, addresses) = serve_both(net, tls, "tls.share_pool=true");
        let mut client = Node::new(settings);
        client.dial(&addresses[first]);
        expect_parts(client.refusal(&addresses[second]), &["tls.share_pool"]);
    }
    expect_together(net, tls, &format!("{settings} tls.share_pool=true"));
}

fn expect_together(net: &Net, tls: &Net, settings: &str) {
    let ((_server, addresses), mut client) = (serve_both(net, tls, settings), Node::new(settings));
    for conn in addresses.map(|address| client.dial(&address)) {
        client.round_trip(conn, b"admitted");
    }
}

fn same_host_peers_that_are_not_trusted_do_not_mix_with_tls(tls: &Net) {
    expect_apart(&Net::new(Transport::Shm), tls, "shm.copy_received=true");
}

fn what_is_sent_before_the_handshake_is_kept_apart_too(tls: &Net) {
    let local = Net::new(Transport::Shm);
    let (server, [same_host, remote]) = serve_both(&local, tls, "tls.share_pool=true");
    let mut client = Node::new("shm.copy_received=true");
    client.dial(&same_host);
    let conn = client.connect(&remote).unwrap();
    expect_parts(client.send(conn, b"a secret").unwrap_err(), &["tls.share_pool"]);

    server.freeze();
    let other = local.server("", Node::echo);
    let mut client = Node::new("shm.copy_received=true");
    let conn = client.connect(&remote).unwrap();
    client.send(conn, b"a secret").unwrap();
    expect_parts(client.refusal(&other.address), &["tls.share_pool"]);
    // The clients' drops wait for it.
    server.thaw();
}

fn peers_that_could_read_the_key_or_cannot_read_the_pool_do_mix(tls: &Net) {
    expect_together(&Net::new(Transport::Shm), tls, "");
    expect_together(&Net::new(Transport::Tcp), tls, "shm.copy_received=true");
}

fn another_user_does_not_mix_with_tls(net: &Net) {
    let tls = Net::new(Transport::Tls);
    shell(&format!("chmod 755 {}", net.directory.path().display()));
    let (_server, [local, remote]) = serve_both(net, &tls, "shm.allow_users=nobody");
    let mut client = Node::new("");
    let conn = client.dial(&remote);
    client.round_trip(conn, b"a secret");
    let as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
    Process::wrapped(&as_nobody, "client", &local, "", |client| {
        expect_parts(client.refusal(&client.address.clone()), &["tls.share_pool"]);
    })
    .finish();
}

fn peers_that_read_the_pool_do_not_mix_with_tls(net: &Net) {
    let tls = Net::new(Transport::Tls);
    expect_apart(net, &tls, "");
    expect_together(net, &tls, "rdma.remote_reads=false");

    // An attempt that nobody answered has shown nothing.
    let (server, mut client) = (tls.server("", Node::echo), Node::new(""));
    assert_eq!(client.refusal(&net.vacant_address()), CloseReason::NoListener);
    client.dial(&server.address);
}
