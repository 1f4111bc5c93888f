//! Meetings over TLS.

use sidelane::FallbackCause::Unlisted;
use sidelane::{CloseReason, Transport};

use super::*;
use crate::harness::certificates::{Authority, NAME};

tests! {
    TLS: a_meeting_moves_only_where_both_list_and_keeps_its_certificates,
        a_meeting_never_comes_about_without_tls_or_with_a_stranger,
        a_redirect_from_a_meeting_never_leaves_tls,
        a_server_that_requires_certificates_has_no_plain_meetings;
    TLS_ON_A_CARD: rdma_is_used_only_if_it_is_listed_beside_tls,
        an_endpoint_with_tls_peers_moves_to_rdma_only_if_it_may_share_its_pool;
}

const SHM_OR_TLS: &str = "auto.transports=shm,tls";

fn as_auto(address: &str) -> String {
    address.replace("tls:", "auto:")
}

fn connect(server: &mut Node, settings: &str) -> (Transport, Vec<Fallback>) {
    let (mut client, address) = (Node::new(settings), server.address.clone());
    let outcome = join(&mut client, server, &address);
    for node in [&client, &*server] {
        let certificates =
            node.connections().map(|conn| node.peer(conn).unwrap().certificate.clone());
        assert_eq!(certificates.last().unwrap().unwrap().dns_names, [NAME]);
    }
    outcome
}

fn a_meeting_moves_only_where_both_list_and_keeps_its_certificates(net: &Net) {
    let address = as_auto(&net.address());
    assert_eq!(
        connect(&mut listening(&address, SHM_OR_TLS), SHM_OR_TLS),
        (Transport::Shm, Vec::new())
    );
    let (transport, fallbacks) =
        connect(&mut listening(&address, SHM_OR_TLS), "auto.transports=rdma,tls");
    assert_eq!((transport, causes(&fallbacks)), (Transport::Tls, vec![Unlisted; 2]));
    assert_eq!(exchange_windows(&address, SHM_OR_TLS), Transport::Shm);
    assert_eq!(exchange_windows(&address, "auto.transports=tls"), Transport::Tls);

    let (mut client, mut server) = (Node::new(""), listening(&address, SHM_OR_TLS));
    let plain = server.address.replace("auto:", "tls:");
    assert_eq!(join(&mut client, &mut server, &plain), (Transport::Tls, Vec::new()));
    let server = net.server("", Node::echo);
    expect(&[], (&as_auto(&server.address), SHM_OR_TLS), "tls", &["listens at tls://"]);
}

fn a_meeting_never_comes_about_without_tls_or_with_a_stranger(net: &Net) {
    let address = as_auto(&net.address());
    let [mut secure, mut plain] =
        [SHM_OR_TLS, "tls.client_certificates=off"].map(|settings| listening(&address, settings));
    let other = Authority::new(net.directory.path(), "other");
    let cases = [
        (&secure, String::new()),
        (&plain, SHM_OR_TLS.to_owned()),
        (&secure, format!("{SHM_OR_TLS} {}", other.trust())),
        (&secure, format!("{SHM_OR_TLS} {}", other.issue(NAME, |_| {}))),
    ];
    for (server, settings) in cases {
        let reason = Node::new(&settings).refusal(&server.address);
        assert!(matches!(reason, CloseReason::Refused(_)), "{settings}: {reason}");
    }
    assert_eq!((secure.turn(), plain.turn()), (0, 0));
}

fn a_redirect_from_a_meeting_never_leaves_tls(net: &Net) {
    let mut front = listening(&as_auto(&net.address()), SHM_OR_TLS);
    let back = Process::server(&as_auto(&net.address()), SHM_OR_TLS, Node::echo);
    let mut follow = |settings, from, to| {
        let [from, to] = [(&front.address, from), (&back.address, to)]
            .map(|(it, scheme)| it.replace("auto", scheme));
        follow_redirect(&mut front, settings, (&from, &to))
    };
    assert_eq!(follow(SHM_OR_TLS, "auto", "auto"), Ok(Transport::Shm));
    assert_eq!(follow(SHM_OR_TLS, "auto", "tls"), Ok(Transport::Tls));
    assert_eq!(follow(SHM_OR_TLS, "tls", "auto"), Ok(Transport::Shm));
    let refused = Err("a redirect cannot leave TLS");
    assert_eq!(follow(SHM_OR_TLS, "auto", "tcp"), refused);
    assert_eq!(follow("auto.transports=rdma,tls", "auto", "rdma"), refused);
    assert_eq!(follow("", "tls", "auto"), refused);
    assert_eq!(follow("auto.transports=rdma,tls", "tls", "auto"), refused);
}

fn a_server_that_requires_certificates_has_no_plain_meetings(net: &Net) {
    let error = Node::new("").listen(as_auto(&net.address())).unwrap_err().to_string();
    assert!(error.contains("client_certificates") && error.contains("auto.transports"), "{error}");
}

fn rdma_is_used_only_if_it_is_listed_beside_tls(_: &Net) {
    let (address, both) = (format!("auto://{}:0", Net::ip()), "auto.transports=rdma,tls");
    assert_eq!(connect(&mut listening(&address, both), both).0, Transport::Rdma);
    assert_eq!(connect(&mut listening(&address, both), "auto.transports=tls").0, Transport::Tls);
    assert_eq!(connect(&mut listening(&address, "auto.transports=tls"), both).0, Transport::Tls);
}

fn an_endpoint_with_tls_peers_moves_to_rdma_only_if_it_may_share_its_pool(_: &Net) {
    let (address, both) = (format!("auto://{}:0", Net::ip()), "auto.transports=rdma,tls");
    let second_client = |more: &str| {
        let mut server = listening(&address, &format!("{both} {more}"));
        connect(&mut server, "auto.transports=tls");
        connect(&mut server, both)
    };
    let (transport, fallbacks) = second_client("");
    assert!(transport == Transport::Tls && fallbacks[1].reason.contains("tls.share_pool"));
    assert_eq!(second_client("tls.share_pool=true").0, Transport::Rdma);
}
