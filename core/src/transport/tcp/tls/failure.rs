//! What rustls's errors and the peer's alerts mean, and who can mend them.
//!
//! A fault in a certificate is `Refused`, on both sides: one finds it, and tells the other by an alert.

use std::time::{Duration, UNIX_EPOCH};

use rustls::pki_types::UnixTime;
use rustls::{AlertDescription, CertificateError, Error};

use super::show_time;
use crate::CloseReason;

pub(super) const ENDED: CloseReason = CloseReason::PeerLost("it ended its TLS session");
pub(super) const TOO_LONG: CloseReason =
    CloseReason::Protocol("a message of the peer's TLS handshake is over 64 KiB");
const FOREIGN: CloseReason =
    CloseReason::Protocol("the peer speaks TLS, but is not Sidelane's; check the port");
const OLD_TLS: CloseReason =
    CloseReason::Protocol("the peer has no TLS 1.3, or no cipher in common; check the port");

/// So many of a certificate's names are listed.
const NAMES: usize = 8;

#[cold]
pub(super) fn explain(error: &Error, is_server: bool) -> CloseReason {
    let peer = if is_server { "the client" } else { "the server" };
    match error {
        Error::InvalidCertificate(fault) => {
            CloseReason::Refused(format!("{peer}'s certificate {}", fault_of_theirs(fault)))
        }
        Error::NoCertificatesPresented => CloseReason::Refused(format!(
            "{peer} showed no certificate, and one is required; set its tls.certificate and tls.key"
        )),
        Error::NoApplicationProtocol
        | Error::AlertReceived(AlertDescription::NoApplicationProtocol) => FOREIGN,
        Error::PeerIncompatible(_)
        | Error::AlertReceived(
            AlertDescription::ProtocolVersion | AlertDescription::HandshakeFailure,
        ) => OLD_TLS,
        Error::AlertReceived(alert) => match fault_of_ours(*alert, is_server) {
            Some(fault) => CloseReason::Refused(format!("{peer} {fault}")),
            None => CloseReason::Protocol("the peer ended TLS with an alert; see its log"),
        },
        Error::DecryptError => {
            CloseReason::Protocol("a TLS record was damaged or forged on its way")
        }
        Error::FailedToGetCurrentTime | Error::FailedToGetRandomBytes => {
            crate::Error::Host(format!("cannot use TLS: {error}")).into()
        }
        _ => CloseReason::Protocol("the peer broke the rules of TLS"),
    }
}

fn fault_of_theirs(fault: &CertificateError) -> String {
    use CertificateError::*;
    let show = |time: &UnixTime| show_time(UNIX_EPOCH + Duration::from_secs(time.as_secs()));
    match fault {
        ExpiredContext { not_after, .. } => {
            format!("expired at {}; renew it, or check this host's clock", show(not_after))
        }
        NotValidYetContext { not_before, .. } => {
            format!("is not valid until {}; check both hosts' clocks", show(not_before))
        }
        NotValidForNameContext { expected, presented } if presented.is_empty() => {
            format!("names no host; make one with {} in its subjectAltName", expected.to_str())
        }
        NotValidForNameContext { expected, presented } => {
            let names = Vec::from_iter(presented.iter().take(NAMES).map(|name| bare_name(name)));
            format!(
                "is not for the name {}, but for {}; dial one of its names, or set tls.server_name",
                expected.to_str(),
                names.join(", ")
            )
        }
        UnknownIssuer | BadSignature => {
            "is from an unknown authority; add that to this side's tls.authority".to_owned()
        }
        InvalidPurposeContext { required, .. } => {
            format!("is not for {required}; make one whose extendedKeyUsage allows that")
        }
        // rustls has no variant for this one, which is what `openssl req -x509` makes by default.
        Other(other) if other.to_string().contains("CaUsedAsEndEntity") => {
            "is an authority's own; make one with basicConstraints=CA:FALSE".to_owned()
        }
        other => format!("cannot be used ({other}); check it with `sidelane doctor` on its host"),
    }
}

/// rustls gives a name as `DnsName("a.example")`. It is the peer's text, and ends up on terminals.
fn bare_name(name: &str) -> String {
    let inner = name.split_once('(').map_or(name, |(_, inner)| inner.trim_end_matches(')'));
    inner.trim_matches('"').chars().take(253).flat_map(char::escape_debug).collect()
}

fn fault_of_ours(alert: AlertDescription, is_server: bool) -> Option<&'static str> {
    use AlertDescription::*;
    Some(match alert {
        CertificateRequired => "requires a certificate; set tls.certificate and tls.key",
        CertificateExpired => {
            "says that this side's certificate has expired, or is not valid yet; renew \
             tls.certificate, or check both hosts' clocks"
        }
        UnknownCA | DecryptError => {
            "says that this side's certificate is from an unknown authority; add that to its \
             tls.authority, or add the missing intermediate to tls.certificate"
        }
        BadCertificate if is_server => {
            "refused this side's certificate, most likely for lacking the name that it dialled; add \
             that to the subjectAltName of tls.certificate"
        }
        UnsupportedCertificate => {
            "says that this side's certificate is for another purpose; check the extendedKeyUsage \
             of tls.certificate"
        }
        BadCertificate | CertificateRevoked | CertificateUnknown | AccessDenied => {
            "refused this side's certificate; check it with `sidelane doctor`, and see the peer's log"
        }
        _ => return None,
    })
}
