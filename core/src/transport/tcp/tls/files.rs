//! The PEM files of `[tls]`: reading them, and reading them again when they have changed.

use std::fmt::Display;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::CertificateError::{BadSignature, UnknownIssuer};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, RootCertStore};

use super::certificate::{self, Parsed, Validity};
use super::provider;
use crate::config::Settings;
use crate::{Certificate, Error, Result};

/// A system's whole bundle of authorities has about 200 KiB.
const MAX_FILE: u64 = 4 << 20;
/// A new socket must have room for the whole handshake.
const MAX_CHAIN: usize = 16 << 10;

/// A file, and the key that names it.
#[derive(Clone, Copy)]
struct Named<'a>(&'static str, &'a Path);

impl Named<'_> {
    fn error(self, cause: impl Display) -> Error {
        Error::Invalid(format!("{}: {:?} {cause}", self.0, self.1))
    }

    fn read(self) -> Result<Vec<u8>> {
        let unreadable = |cause: std::io::Error| match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Error::os(format_args!("read {}", self.0), cause),
            _ => self.error(format_args!("cannot be read: {cause}; check the path and its rights")),
        };
        // To open a pipe would block the control thread.
        let found = fs::metadata(self.1).map_err(unreadable)?;
        if !found.is_file() || found.len() > MAX_FILE {
            return Err(self.error("is not an ordinary file of at most 4 MiB; name a PEM file"));
        }
        let bytes = fs::read(self.1).map_err(unreadable)?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    }

    /// It does not repeat rustls's error, which can quote the file.
    fn not_pem(self, error: pem::Error, wanted: &str) -> Error {
        match error {
            pem::Error::NoItemsFound => self.error(format_args!("holds no {wanted}")),
            _ => self.error("is cut short or damaged; write it again"),
        }
    }

    fn certificates(self) -> Result<Vec<CertificateDer<'static>>> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.read()?).collect();
        found
            .and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
            .map_err(|error| {
                self.not_pem(error, "certificate; name a PEM file with BEGIN CERTIFICATE")
            })
    }

    fn private_key(self) -> Result<PrivateKeyDer<'static>> {
        let bytes = self.read()?;
        PrivateKeyDer::from_pem_slice(&bytes).map_err(|error| {
            if String::from_utf8_lossy(&bytes).contains("ENCRYPTED") {
                return self.error("has a passphrase; take that off with `openssl pkey`");
            }
            self.not_pem(error, "private key; name a PEM file with BEGIN PRIVATE KEY")
        })
    }
}

/// This side's certificate with its chain, and the key that belongs to it.
pub(crate) struct Pair {
    pub(super) key: Arc<CertifiedKey>,
    pub(crate) certificate: Certificate,
    pub(crate) validity: Validity,
    /// It can sign other certificates, so no peer takes it as a side's own.
    pub(crate) is_authority: bool,
}

impl Pair {
    pub(crate) fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let (chain_file, key_file) = (Named("tls.certificate", certificate), Named("tls.key", key));
        let chain = chain_file.certificates()?;
        if chain.iter().map(|one| one.len()).sum::<usize>() > MAX_CHAIN {
            return Err(
                chain_file.error("holds over 16 KiB; keep only this side's own chain in it")
            );
        }
        let damaged = |cause| chain_file.error(format_args!("is damaged ({cause}); make it again"));
        let Parsed { certificate, mut validity, is_authority } =
            certificate::parse(&chain[0]).map_err(damaged)?;
        for signer in &chain[1..] {
            validity = validity.and(certificate::parse(signer).map_err(damaged)?.validity);
        }
        let key = CertifiedKey::from_der(chain, key_file.private_key()?, &provider());
        let key = key.map_err(|error| match error {
            rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => key_file.error(
                "does not match the first certificate in tls.certificate; name the two of one pair",
            ),
            rustls::Error::InvalidCertificate(_) => chain_file.error(
                "is not of X.509 version 3, or has an unknown critical extension; make one with a \
                 subjectAltName",
            ),
            _ => key_file.error(
                "is of a kind that cannot be used; make one for P-256, P-384, Ed25519, or RSA of \
                 2,048 to 4,096 bits",
            ),
        })?;
        Ok(Self { key: Arc::new(key), certificate, validity, is_authority })
    }

    /// Says yes too if another fault, such as its dates, ends the check first.
    pub(crate) fn is_signed_by(&self, authority: &Arc<RootCertStore>) -> bool {
        let (own, signers) = self.key.cert.split_first().expect("it was read with one");
        let outcome = ParsedCertificate::try_from(own).and_then(|own| {
            let (now, algorithms) =
                (UnixTime::now(), provider().signature_verification_algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, authority, signers, now, algorithms)
        });
        let is_unknown = |fault: &_| matches!(fault, UnknownIssuer | BadSignature);
        !matches!(outcome, Err(rustls::Error::InvalidCertificate(fault)) if is_unknown(&fault))
    }
}

pub(crate) fn read_authority(path: &Path) -> Result<Arc<RootCertStore>> {
    let (file, mut roots) = (Named("tls.authority", path), RootCertStore::empty());
    for (at, certificate) in file.certificates()?.into_iter().enumerate() {
        roots.add(certificate).map_err(|cause| {
            file.error(format_args!("is damaged in certificate {} ({cause}); remove that", at + 1))
        })?;
    }
    Ok(Arc::new(roots))
}

/// What changes when a file is written or replaced, or a link on the way to it is.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

fn stamp_of(path: &PathBuf) -> Stamp {
    let found = fs::metadata(path).ok()?;
    Some((found.dev(), found.ino(), found.size(), found.ctime(), found.ctime_nsec()))
}

/// The last good contents of some files.
struct Renewable<T, const N: usize> {
    paths: [PathBuf; N],
    stamps: [Stamp; N],
    read: fn(&[PathBuf; N]) -> Result<T>,
    value: T,
    /// Why they could not be taken up at the last look, so that it is logged once.
    fault: Option<Error>,
}

impl<T, const N: usize> Renewable<T, N> {
    fn open(paths: [PathBuf; N], read: fn(&[PathBuf; N]) -> Result<T>) -> Result<Self> {
        // Before the read, or a change during it could be missed.
        let stamps = paths.each_ref().map(stamp_of);
        Ok(Self { value: read(&paths)?, paths, stamps, read, fault: None })
    }

    fn current(&mut self) -> &T {
        let stamps = self.paths.each_ref().map(stamp_of);
        if stamps != self.stamps {
            match (self.read)(&self.paths) {
                Ok(value) => {
                    tracing::info!(target: "sidelane::tls", files = ?self.paths, "took up new TLS files");
                    (self.value, self.stamps, self.fault) = (value, stamps, None);
                }
                Err(cause) if self.fault.as_ref() == Some(&cause) => {}
                Err(cause) => {
                    tracing::warn!(target: "sidelane::tls", %cause, "kept the old TLS files");
                    self.fault = Some(cause);
                }
            }
        }
        &self.value
    }
}

/// The files that some settings name. The authority is renewed apart from the pair, so that a
/// broken pair cannot keep a withdrawn authority in use.
pub(super) struct Files {
    pair: Option<Renewable<Pair, 2>>,
    authority: Option<Renewable<Arc<RootCertStore>, 1>>,
}

fn pair_paths(settings: &Settings) -> Option<[PathBuf; 2]> {
    settings.tls_certificate.clone().zip(settings.tls_key.clone()).map(Into::into)
}

/// Peers would refuse it, but may have other clocks, and a new one can still be put in its place.
fn read_pair_and_warn([certificate, key]: &[PathBuf; 2]) -> Result<Pair> {
    let pair = Pair::read(certificate, key)?;
    if let Some(fault) = pair.validity.fault() {
        tracing::warn!(target: "sidelane::tls", "tls.certificate: {certificate:?} {fault}, so peers will refuse it");
    }
    Ok(pair)
}

impl Files {
    pub(super) fn open(settings: &Settings) -> Result<Self> {
        let pair = pair_paths(settings).map(|paths| Renewable::open(paths, read_pair_and_warn));
        let authority = settings.tls_authority.clone();
        let authority = authority.map(|path| Renewable::open([path], |[it]| read_authority(it)));
        Ok(Self { pair: pair.transpose()?, authority: authority.transpose()? })
    }

    pub(super) fn are_named_by(&self, settings: &Settings) -> bool {
        self.pair.as_ref().map(|pair| &pair.paths) == pair_paths(settings).as_ref()
            && self.authority.as_ref().map(|it| &it.paths[0]) == settings.tls_authority.as_ref()
    }

    pub(super) fn key(&mut self) -> Option<Arc<CertifiedKey>> {
        self.pair.as_mut().map(|pair| pair.current().key.clone())
    }

    pub(super) fn authority(&mut self) -> Option<Arc<RootCertStore>> {
        self.authority.as_mut().map(|authority| authority.current().clone())
    }
}
