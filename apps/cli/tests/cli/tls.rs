//! The benchmarks, `stat` and `doctor` over TLS.

#[path = "../../../../core/tests/behaviour/harness/authority.rs"]
mod authority;

use std::os::unix::fs::PermissionsExt;
use std::time::SystemTime;

use authority::{Authority, Issued};
use rcgen::{BasicConstraints, IsCa, date_time_ymd};

use super::*;

/// The option for a file with these settings, each `key=value`.
fn config(directory: &tempfile::TempDir, settings: &str) -> String {
    let line = |pair: &str| pair.replacen('=', " = '", 1) + "'\n";
    let (_, path) = tempfile::NamedTempFile::new_in(directory).unwrap().keep().unwrap();
    fs::write(&path, settings.split_whitespace().map(line).collect::<String>()).unwrap();
    format!("--config {}", path.display())
}

#[test]
fn every_operation_verifies_and_stat_shows_who_the_client_is() {
    let directory = tempfile::tempdir().unwrap();
    let authority = Authority::new(directory.path(), "authority");
    let [own, shown] = ["127.0.0.1", "client.example"].map(|name| authority.issue(name, |_| {}));
    let trust = format!("{} tls.client_certificates=require workers.idle=sleep", authority.trust());
    let [serving, dialling] = [own, shown].map(|it| config(&directory, &format!("{trust} {it}")));
    let (mut server, address) = Running::server(&format!("tls://127.0.0.1:0 {serving}"));
    verify_everything("tls", &format!("{address} {dialling}"), "0 129 65537 4MiB", "2049");
    success(command(&format!("doctor --connect {address} {dialling}")).output().unwrap());

    let _client =
        Running::start(&format!("bench latency --connect {address} {dialling} --duration 1h"));
    eventually("the client shows", || {
        let shown = success(command(&format!("stat {}", server.0.id())).output().unwrap());
        shown.contains("tls://127.0.0.1:") && shown.contains("(client.example)")
    });

    let unknown = config(&directory, &authority.trust());
    let refused =
        command(&format!("bench latency --connect {address} {unknown}")).output().unwrap();
    expect_failure(&refused, 1, &["requires a certificate"]);
    let mut log = BufReader::new(server.0.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("the client showed no certificate")));
}

#[test]
fn doctor_checks_the_files_their_dates_and_the_key() {
    let directory = tempfile::tempdir().unwrap();
    let [ours, other] = ["ours", "other"].map(|name| Authority::new(directory.path(), name));
    let issue = |change: fn(&mut _)| ours.issue("node.example", change);
    let (good, open) = (issue(|_| {}), issue(|_| {}));
    fs::set_permissions(&open.key, fs::Permissions::from_mode(0o644)).unwrap();
    let mismatched = Issued { certificate: good.certificate.clone(), key: open.key.clone() };
    let due = issue(|it| it.not_after = (SystemTime::now() + Duration::from_secs(3600)).into());
    let expired = issue(|it| it.not_after = date_time_ymd(2020, 1, 2));
    let signer = issue(|it| it.is_ca = IsCa::Ca(BasicConstraints::Unconstrained));
    let cases = [
        (good.to_string(), "certificate", "ok", "for node.example, until 4096"),
        (due.to_string(), "certificate", "warning", "expires at"),
        (expired.to_string(), "certificate", "error", "expired at 2020-01-02"),
        (mismatched.to_string(), "certificate", "error", "does not match"),
        (signer.to_string(), "certificate", "error", "an authority's own"),
        (other.issue("a", |_| {}).to_string(), "certificate", "warning", "not signed by"),
        (open.to_string(), "key", "warning", "every user"),
        (format!("tls.authority={}", good.key.display()), "authority", "error", "no certificate"),
    ];
    for (settings, subject, severity, detail) in cases {
        let trust = if subject == "authority" { String::new() } else { ours.trust() };
        let option = config(&directory, &format!("{trust} {settings}"));
        let report = json(&command(&format!("doctor --json {option}")).output().unwrap());
        let found = finding(&report, subject, severity);
        assert!(found["detail"].as_str().unwrap().contains(detail), "{found}");
        assert_eq!(report["ok"], severity != "error");
    }
}
