//! What only TLS has: certificates, a handshake that anyone can begin, and records.

mod checks;
mod mixing;
mod records;
mod renewal;
mod strangers;

use sidelane::CloseReason;

use crate::harness::certificates::{Authority, set_common_settings};
use crate::harness::*;

pub fn tests() -> Vec<Test> {
    [checks::tests(), mixing::tests(), records::tests(), renewal::tests(), strangers::tests()]
        .concat()
}

/// From here on, each side has only the `[tls]` settings that it is given.
fn own_authority(net: &Net) -> Authority {
    set_common_settings("");
    Authority::new(net.directory.path(), "own")
}

/// Echoes, and says each warning that it logs.
fn logging_server(address: &str, settings: &str) -> Process {
    let mut server = Process::server(address, settings, |server| {
        say_warnings();
        server.echo();
    });
    assert_eq!(server.hear(), "logging");
    server
}

#[track_caller]
fn expect_parts(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)) && !text.contains('\n'), "{text}");
}

#[track_caller]
fn expect_refused(reason: CloseReason, parts: &[&str]) {
    assert!(matches!(reason, CloseReason::Refused(_)), "{reason:?}");
    expect_parts(reason, parts);
}
