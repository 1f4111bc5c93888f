//! Whom each side admits, and what both are told when it does not.

use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, IsCa, SanType, date_time_ymd};
use sidelane::{CloseReason, Error, Transport};

use super::{expect_parts, expect_refused, logging_server, own_authority};
use crate::harness::certificates::{Authority, NAME};
use crate::harness::*;

tests! {
    TLS: row_70_a_servers_bad_certificate_is_explained_to_both_sides,
        row_70_a_clients_bad_certificate_is_explained_to_both_sides,
        row_70_a_plain_peer_is_named_in_both_directions,
        a_request_and_a_connection_show_who_the_peer_is,
        a_client_is_asked_for_a_certificate_only_as_configured,
        a_file_that_cannot_be_used_is_named_with_its_key,
        listeners_at_one_port_must_agree_on_whom_they_admit,
        a_redirect_never_leaves_tls_and_is_checked_anew;
}

type Change = fn(&mut CertificateParams);

const EXPIRED: Change = |params| params.not_after = date_time_ymd(2020, 1, 2);
const EARLY: Change = |params| params.not_before = date_time_ymd(2999, 1, 2);
const AS_IT_IS: Change = |_| {};

fn row_70_a_servers_bad_certificate_is_explained_to_both_sides(net: &Net) {
    let (ours, host) = (own_authority(net), Net::loopback().to_string());
    let (other, namesake) =
        (Authority::new(net.directory.path(), "other"), tempfile::tempdir().unwrap());
    let cases: [(_, &[_], _); 8] = [
        (ours.issue(&host, EXPIRED), &["expired at 2020-01-02T00:00:00Z"], "has expired"),
        (ours.issue(&host, EARLY), &["not valid until 2999-01-02"], "not valid yet"),
        (
            ours.issue(NAME, AS_IT_IS),
            &["not for the name", &host, NAME],
            "the name that it dialled",
        ),
        (ours.issue(&host, |it| it.subject_alt_names.clear()), &["subjectAltName"], "the name"),
        (
            other.issue(&host, AS_IT_IS),
            &["unknown authority", "tls.authority"],
            "unknown authority",
        ),
        (
            Authority::new(namesake.path(), "own").issue(&host, AS_IT_IS),
            &["unknown authority"],
            "unknown authority",
        ),
        (
            ours.issue(&host, |it| it.extended_key_usages = vec![ClientAuth]),
            &["extendedKeyUsage"],
            "extendedKeyUsage",
        ),
        (
            ours.issue(&host, |it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)),
            &["CA:FALSE"],
            "refused this side's certificate",
        ),
    ];
    let mut client = Node::new(&ours.trust());
    for (issued, to_client, to_server) in cases {
        let mut server = logging_server(&net.address(), &issued.to_string());
        let reason = client.refusal(&server.address);
        expect_refused(reason, &[&["the server's certificate"], to_client].concat());
        expect_parts(server.hear(), &["TLS handshake failed", "127.0.0.1:", to_server]);
    }
    eventually("all are counted", || client.counters().closes["refused"] == 8);
}

fn row_70_a_clients_bad_certificate_is_explained_to_both_sides(net: &Net) {
    let (ours, other) = (own_authority(net), Authority::new(net.directory.path(), "other"));
    let (trust, own) = (ours.trust(), ours.issue(&Net::loopback().to_string(), AS_IT_IS));
    let for_servers: Change = |it| it.extended_key_usages = vec![ServerAuth];
    let cases = [
        ("require", String::new(), "requires a certificate", "showed no certificate"),
        ("require", ours.issue(NAME, EXPIRED).to_string(), "has expired", "expired at 2020-01-02"),
        ("require", other.issue(NAME, AS_IT_IS).to_string(), "unknown authority", "tls.authority"),
        ("require", ours.issue(NAME, for_servers).to_string(), "purpose", "extendedKeyUsage"),
        ("prefer", other.issue(NAME, AS_IT_IS).to_string(), "unknown authority", "tls.authority"),
    ];
    for (policy, shown, to_client, to_server) in cases {
        let settings = format!("{trust} {own} tls.client_certificates={policy}");
        let mut server = logging_server(&net.address(), &settings);
        let reason = Node::new(&format!("{trust} {shown}")).refusal(&server.address);
        expect_refused(reason, &["the server", to_client]);
        expect_parts(server.hear(), &["the client", to_server]);
    }
}

fn row_70_a_plain_peer_is_named_in_both_directions(net: &Net) {
    let (mut server, mut client) = (logging_server(&net.address(), ""), Node::new(""));
    expect_refused(
        client.refusal(&server.address.replace("tls:", "tcp:")),
        &["dial it with tls://"],
    );
    expect_parts(server.hear(), &["the client speaks plain TCP"]);

    let plain = Net::new(Transport::Tcp).server("", Node::echo);
    let reason = client.refusal(&plain.address.replace("tcp:", "tls:"));
    expect_refused(reason, &["the server speaks plain TCP", "tls://"]);
}

fn a_request_and_a_connection_show_who_the_peer_is(net: &Net) {
    const ID: &str = "spiffe://example/orders";
    let (authority, host) = (own_authority(net), Net::loopback());
    let (trust, own) = (authority.trust(), authority.issue(&host.to_string(), AS_IT_IS));
    let mut server = Node::new(&format!("{trust} {own} tls.client_certificates=require"));
    let address = server.listen(net.address()).unwrap().address().clone();
    let shown = authority.issue(NAME, |params| {
        params.subject_alt_names.push(SanType::URI(ID.try_into().unwrap()));
        params.not_after = date_time_ymd(2999, 1, 1);
    });
    let mut client = Node::new(&format!("{trust} {shown}"));
    let conn = client.connect(&address).unwrap();

    let request = server.request();
    let certificate = request.peer().certificate.clone().unwrap();
    assert_eq!(request.peer().address.transport(), Transport::Tls);
    assert_eq!((certificate.to_string(), &certificate.subject), (ID.into(), &format!("CN={NAME}")));
    assert!(certificate.dns_names == [NAME] && certificate.uris == [ID]);
    assert_eq!(certificate.expires, date_time_ymd(2999, 1, 1));
    let accepted = server.accept(request).unwrap();
    server.established(accepted);
    assert_eq!(server.peer(accepted).unwrap().certificate, Some(certificate));
    assert_eq!(server.counters().connections[0].certificate.as_deref(), Some(ID));

    client.established(conn);
    assert_eq!(client.peer(conn).unwrap().certificate.as_ref().unwrap().ip_addresses, [host]);
}

fn a_client_is_asked_for_a_certificate_only_as_configured(net: &Net) {
    let authority = own_authority(net);
    let own = authority.issue(NAME, AS_IT_IS).to_string();
    let trust = format!("{} tls.server_name={NAME}", authority.trust());
    for (policy, shown, is_known) in
        [("off", &*own, false), ("prefer", "", false), ("prefer", &own, true)]
    {
        let mut server = Node::new(&format!("{trust} {own} tls.client_certificates={policy}"));
        let mut client = Node::new(&format!("{trust} {shown}"));
        client.connect(server.listen(net.address()).unwrap().address()).unwrap();
        assert_eq!(server.request().peer().certificate.is_some(), is_known, "{policy}");
    }
}

fn a_file_that_cannot_be_used_is_named_with_its_key(net: &Net) {
    let (authority, directory) = (own_authority(net), net.directory.path().display());
    let [own, other] = [(); 2].map(|()| authority.issue(NAME, AS_IT_IS));
    let [certificate, key] = [&own.certificate, &own.key].map(|path| path.display());
    let whole = std::fs::read(&own.certificate).unwrap();
    std::fs::write(format!("{directory}/half"), &whole[..whole.len() / 2]).unwrap();
    std::fs::write(format!("{directory}/long"), whole.repeat(100)).unwrap();
    let locked = std::fs::read_to_string(&own.key).unwrap().replace("PRIVATE", "ENCRYPTED PRIVATE");
    std::fs::write(format!("{directory}/locked"), locked).unwrap();
    let cases: [(_, &[_]); 9] = [
        (format!("{own} tls.key={directory}/locked"), &["tls.key", "has a passphrase"]),
        (String::new(), &["tls.certificate: a server needs one"]),
        (format!("{own} tls.key={directory}/none"), &["tls.key", "/none", "cannot be read"]),
        (format!("{own} tls.key={}", other.key.display()), &["tls.key", "does not match"]),
        (format!("{own} tls.key={certificate}"), &["tls.key", "holds no private key"]),
        (format!("{own} tls.certificate={key}"), &["tls.certificate", "holds no certificate"]),
        (format!("{own} tls.certificate={directory}/half"), &["tls.certificate", "cut short"]),
        (format!("{own} tls.certificate={directory}/long"), &["tls.certificate", "16 KiB"]),
        (format!("{own} tls.authority={directory}"), &["tls.authority", "not an ordinary file"]),
    ];
    for (settings, parts) in cases {
        let error = Node::new(&settings).listen(net.address()).unwrap_err();
        assert!(matches!(error, Error::Invalid(_)));
        expect_parts(error, parts);
    }
    let server = net.server(&own.to_string(), Node::echo);
    expect_parts(Node::new("").refusal(&server.address), &["tls.authority: a client needs it"]);
}

fn listeners_at_one_port_must_agree_on_whom_they_admit(net: &Net) {
    let [mut lax, mut same] = [(); 2].map(|()| Node::new("tls.client_certificates=off"));
    let first = lax.listen(net.service(&net.address(), "open")).unwrap().address().to_string();
    same.listen(first.replace("open", "also")).unwrap();
    let error = Node::new("").listen(first.replace("open", "strict")).unwrap_err();
    expect_parts(error, &["other [tls] settings"]);
    let plain = first.replace("tls:", "tcp:").replace("open", "plain");
    assert!(matches!(lax.listen(plain), Err(Error::AddressInUse(_))));
}

fn a_redirect_never_leaves_tls_and_is_checked_anew(net: &Net) {
    let (mut front, mut client) = (Node::new(""), Node::new(""));
    let address = front.listen(net.address()).unwrap().address().clone();
    let plain = Net::new(Transport::Tcp).server("", Node::echo);
    let unknown = Authority::new(net.directory.path(), "other").issue(NAME, AS_IT_IS);
    let impostor = net.server(&unknown.to_string(), Node::echo);
    let mut redirect_to = |to: &str| {
        let conn = client.connect(&address).unwrap();
        front.request().redirect(to).unwrap();
        client.closed(conn)
    };
    for to in [plain.address.clone(), plain.address.replace("tcp:", "rdma:")] {
        let reason = redirect_to(&to);
        assert!(matches!(reason, CloseReason::Redirected { why, .. } if why.contains("leave TLS")));
    }
    expect_refused(redirect_to(&impostor.address), &["unknown authority"]);
}
