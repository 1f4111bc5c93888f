//! Reading the names and the dates in a certificate. Only rustls decides whether to trust one.

use std::net::IpAddr;
use std::time::SystemTime;

use x509_cert::der::{self, DateTime, Decode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};

use crate::Certificate;

/// When a certificate, or all of a chain, can be used.
#[derive(Clone, Copy)]
pub(crate) struct Validity {
    pub(crate) from: SystemTime,
    pub(crate) until: SystemTime,
}

impl Validity {
    pub(super) fn and(self, other: Self) -> Self {
        Self { from: self.from.max(other.from), until: self.until.min(other.until) }
    }

    /// Why peers would refuse it now, if they would.
    pub(crate) fn fault(&self) -> Option<String> {
        match SystemTime::now() {
            now if now > self.until => Some(format!("expired at {}", show_time(self.until))),
            now if now < self.from => Some(format!("is not valid until {}", show_time(self.from))),
            _ => None,
        }
    }
}

/// As in `2031-05-01T12:00:00Z`.
pub(crate) fn show_time(time: SystemTime) -> String {
    DateTime::from_system_time(time).map_or("an unknown time".to_owned(), |time| time.to_string())
}

pub(super) struct Parsed {
    pub(super) certificate: Certificate,
    pub(super) validity: Validity,
    pub(super) is_authority: bool,
}

pub(super) fn parse(der: &[u8]) -> der::Result<Parsed> {
    let parsed = x509_cert::Certificate::from_der(der)?;
    let fields = parsed.tbs_certificate();
    let validity = Validity {
        from: fields.validity().not_before.to_system_time(),
        until: fields.validity().not_after.to_system_time(),
    };
    let mut certificate = Certificate {
        subject: fields.subject().to_string(),
        dns_names: Vec::new(),
        ip_addresses: Vec::new(),
        uris: Vec::new(),
        expires: validity.until,
        der: der.to_vec(),
    };
    for name in fields.get_extension::<SubjectAltName>()?.into_iter().flat_map(|(_, all)| all.0) {
        match name {
            GeneralName::DnsName(name) => certificate.dns_names.push(name.to_string()),
            GeneralName::IpAddress(ip) => certificate.ip_addresses.extend(ip_of(ip.as_bytes())),
            GeneralName::UniformResourceIdentifier(uri) => certificate.uris.push(uri.to_string()),
            _ => {}
        }
    }
    let is_authority = fields.get_extension::<BasicConstraints>()?.is_some_and(|(_, it)| it.ca);
    Ok(Parsed { certificate, validity, is_authority })
}

fn ip_of(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
