//! Authorities and certificates, which each test makes for itself. The command's tests use this too.

use std::fs;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    pub file: PathBuf,
}

impl Authority {
    pub fn new(directory: &Path, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let file = directory.join(format!("{name}.pem"));
        fs::write(&file, issuer.pem()).unwrap();
        Self { issuer, file }
    }

    /// The setting that trusts it.
    pub fn trust(&self) -> String {
        format!("tls.authority={}", self.file.display())
    }

    /// A certificate for this name, in files of their own.
    pub fn issue(&self, name: &str, change: impl FnOnce(&mut CertificateParams)) -> Issued {
        let (mut params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        change(&mut params);
        let file = |contents: String| {
            let file = tempfile::NamedTempFile::new_in(self.file.parent().unwrap()).unwrap();
            fs::write(&file, contents).unwrap();
            file.keep().unwrap().1
        };
        let certificate = file(params.signed_by(&key, &self.issuer).unwrap().pem());
        Issued { certificate, key: file(key.serialize_pem()) }
    }
}

/// It is shown as the settings that use it.
pub struct Issued {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl std::fmt::Display for Issued {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "tls.certificate={} tls.key={}", self.certificate.display(), self.key.display())
    }
}
