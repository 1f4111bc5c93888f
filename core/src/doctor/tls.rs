//! Whether the files of `[tls]` can be used, and for how long.

use super::{Findings, Severity};
use crate::config::Settings;
use crate::{Transport, transport};

pub(super) fn has_files(settings: &Settings) -> bool {
    settings.tls_certificate.is_some() || settings.tls_authority.is_some()
}

pub(super) fn examine(findings: &mut Findings, settings: &Settings) {
    let is_wanted = has_files(settings);
    match transport::not_built(Transport::Tls) {
        Some(why) if is_wanted => {
            findings.add(Severity::Error, "tls", why, "cargo install with --features tls")
        }
        Some(why) => findings.fine("tls", why),
        None if !is_wanted => findings
            .fine("tls", "tls:// needs tls.authority to dial, and tls.certificate to listen"),
        #[cfg(feature = "tls")]
        None => files::examine(findings, settings),
        #[cfg(not(feature = "tls"))]
        None => {}
    }
}

#[cfg(feature = "tls")]
mod files {
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;
    use std::time::{Duration, SystemTime};

    use super::{Findings, Settings, Severity};
    use crate::Error;
    use crate::transport::tcp::tls::{Pair, read_authority, show_time};

    /// A certificate is due within this, or within the last fifth of a shorter life.
    const NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
    const RENEW: &str = "put a new certificate in its place, which needs no restart";

    pub(super) fn examine(findings: &mut Findings, settings: &Settings) {
        let authority = settings.tls_authority.as_deref().map(read_authority);
        match &authority {
            Some(Ok(authority)) => {
                findings.fine("authority", format_args!("{} trusted", authority.len()))
            }
            Some(Err(error)) => report(findings, "authority", error),
            None => findings.fine("authority", "there is none, so this side cannot dial tls://"),
        }
        let (Some(certificate), Some(key)) = (&settings.tls_certificate, &settings.tls_key) else {
            return findings
                .fine("certificate", "there is none, so this side cannot listen at tls://");
        };
        let pair = match Pair::read(certificate, key) {
            Ok(pair) => pair,
            Err(error) => return report(findings, "certificate", &error),
        };
        examine_certificate(findings, &pair);
        if let Some(Ok(authority)) = authority
            && !pair.is_signed_by(&authority)
        {
            findings.warn(
                "certificate",
                "it is not signed by tls.authority, so peers that share that file will refuse it",
                "add any intermediates to tls.certificate, unless its peers trust another authority",
            );
        }
        examine_key(findings, key);
    }

    /// Each of those errors ends with its remedy.
    fn report(findings: &mut Findings, subject: &'static str, error: &Error) {
        let text = error.to_string();
        let (detail, remedy) = text.rsplit_once("; ").unwrap_or((&text, "check the file"));
        findings.add(Severity::Error, subject, detail, remedy);
    }

    fn examine_certificate(findings: &mut Findings, pair: &Pair) {
        let (Pair { certificate, validity, .. }, now) = (pair, SystemTime::now());
        let ips = certificate.ip_addresses.iter().map(ToString::to_string);
        let hosts = Vec::from_iter(certificate.dns_names.iter().cloned().chain(ips)).join(", ");
        let until = show_time(validity.until);
        let [life, left] = [validity.from, now]
            .map(|start| validity.until.duration_since(start).unwrap_or_default());
        if let Some(fault) = validity.fault() {
            let detail = format_args!("tls.certificate, that of {certificate}, {fault}");
            findings.add(
                Severity::Error,
                "certificate",
                detail,
                format_args!("{RENEW}, or set the clock"),
            );
        } else if pair.is_authority {
            let detail = "tls.certificate is an authority's own, which peers refuse";
            findings.add(
                Severity::Error,
                "certificate",
                detail,
                "make one with basicConstraints=CA:FALSE",
            );
        } else if left < NOTICE.min(life / 5) {
            findings.warn(
                "certificate",
                format_args!("that of {certificate} expires at {until}"),
                RENEW,
            );
        } else if hosts.is_empty() {
            let detail = format_args!(
                "{certificate}, until {until}. It names no host, so it suits only a client"
            );
            findings.fine("certificate", detail);
        } else {
            findings
                .fine("certificate", format_args!("for {}, until {until}", hosts.escape_debug()));
        }
    }

    fn examine_key(findings: &mut Findings, key: &Path) {
        if std::fs::metadata(key).is_ok_and(|found| found.permissions().mode() & 0o004 != 0) {
            let detail = "it matches the certificate, but its mode lets every user read it";
            findings.warn("key", detail, format_args!("chmod o-r {key:?}"));
        } else {
            findings.fine("key", "it matches the certificate");
        }
    }
}
