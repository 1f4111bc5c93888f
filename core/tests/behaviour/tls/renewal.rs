//! New files are taken up while connections stay open.

use std::fs;

use super::{expect_parts, expect_refused, logging_server, own_authority};
use crate::harness::certificates::{Authority, Issued, NAME};
use crate::harness::*;

tests! {
    TLS: row_71_a_new_pair_is_taken_up_only_once_it_is_whole,
        row_71_a_withdrawn_authority_admits_nobody_new,
        a_client_follows_links_that_are_switched;
}

/// One for the usual name, which tells itself from others by a second.
fn issue(authority: &Authority, edition: &str) -> Issued {
    let second = rcgen::SanType::DnsName(edition.try_into().unwrap());
    authority.issue(NAME, |params| params.subject_alt_names.push(second))
}

fn row_71_a_new_pair_is_taken_up_only_once_it_is_whole(net: &Net) {
    let authority = own_authority(net);
    let [old, new] = ["old", "new"].map(|edition| issue(&authority, edition));
    let mut server = logging_server(&net.address(), &old.to_string());
    let mut client = Node::new(&format!("{} tls.server_name={NAME}", authority.trust()));
    let (address, first) = (server.address.clone(), client.dial(&server.address));
    let mut edition = || {
        let conn = client.dial(&address);
        client.peer(conn).unwrap().certificate.as_ref().unwrap().dns_names[1].clone()
    };
    let whole = fs::read(&new.certificate).unwrap();
    for (contents, fault) in
        [(&whole[..0], "holds no"), (&whole[..300], "cut short"), (&whole, "not match")]
    {
        fs::write(&old.certificate, contents).unwrap();
        // Were it logged twice, the next round would hear this one's.
        assert_eq!([edition(), edition()], ["old"; 2]);
        expect_parts(server.hear(), &["kept the old TLS files", fault]);
    }
    fs::rename(&new.key, &old.key).unwrap();
    assert_eq!(edition(), "new");
    fs::remove_file(&old.key).unwrap();
    assert_eq!(edition(), "new");
    expect_parts(server.hear(), &["tls.key", "cannot be read"]);
    client.round_trip(first, b"still open");
}

fn row_71_a_withdrawn_authority_admits_nobody_new(net: &Net) {
    let (old, new) = (own_authority(net), Authority::new(net.directory.path(), "new"));
    let (own, trusted) = (issue(&old, "server"), net.directory.path().join("trusted"));
    fs::copy(&old.file, &trusted).unwrap();
    let settings =
        format!("{own} tls.client_certificates=require tls.authority={}", trusted.display());
    let server = net.server(&settings, Node::echo);
    let [mut former, mut later] = [&old, &new].map(|authority| {
        Node::new(&format!("{} tls.server_name={NAME} {}", old.trust(), issue(authority, "client")))
    });
    let conn = former.dial(&server.address);
    expect_refused(later.refusal(&server.address), &["unknown authority"]);

    // Even while the server's own pair is broken.
    fs::write(&own.key, "").unwrap();
    fs::copy(&new.file, &trusted).unwrap();
    later.dial(&server.address);
    expect_refused(former.refusal(&server.address), &["unknown authority"]);
    former.round_trip(conn, b"still open");
}

/// As Kubernetes renews a Secret.
fn a_client_follows_links_that_are_switched(net: &Net) {
    let (authority, link) = (own_authority(net), net.directory.path().join("current"));
    let switch_to = |edition| {
        let (issued, directory) = (issue(&authority, edition), link.with_file_name(edition));
        fs::create_dir(&directory).unwrap();
        fs::rename(issued.certificate, directory.join("tls.crt")).unwrap();
        fs::rename(issued.key, directory.join("tls.key")).unwrap();
        std::os::unix::fs::symlink(edition, link.with_extension("new")).unwrap();
        fs::rename(link.with_extension("new"), &link).unwrap();
    };
    let (trust, own) = (authority.trust(), issue(&authority, "server"));
    let mut server = Node::new(&format!("{trust} {own} tls.client_certificates=require"));
    let address = server.listen(net.address()).unwrap().address().clone();
    let linked = Issued { certificate: link.join("tls.crt"), key: link.join("tls.key") };
    let mut client = Node::new(&format!("{trust} {linked} tls.server_name={NAME}"));
    for edition in ["old", "new"] {
        switch_to(edition);
        client.connect(&address).unwrap();
        assert_eq!(server.request().peer().certificate.as_ref().unwrap().dns_names[1], edition);
    }
}
