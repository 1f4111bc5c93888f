//! The certificate that all sides of a test have, unless it gives them others.

use std::path::Path;
use std::sync::Mutex;

pub use super::authority::{Authority, Issued};

/// The name in the common certificate. It is never looked up.
pub const NAME: &str = "node.example";

/// The `[tls]` settings of every endpoint of the current test, in this process and its peers.
static COMMON: Mutex<String> = Mutex::new(String::new());

pub fn common_settings() -> String {
    COMMON.lock().unwrap().clone()
}

/// The same, for a program that reads its settings from variables.
pub fn common_variables() -> Vec<(String, String)> {
    let variable = |pair: &str| {
        let (key, value) = pair.split_once('=').unwrap();
        (format!("SIDELANE_{}", key.replace('.', "_").to_uppercase()), value.to_owned())
    };
    common_settings().split_whitespace().map(variable).collect()
}

pub fn set_common_settings(settings: &str) {
    *COMMON.lock().unwrap() = settings.to_owned();
}

/// Gives all sides one certificate, which each must show.
pub(super) fn issue_common(directory: &Path) {
    let authority = Authority::new(directory, "common");
    let (trust, own) = (authority.trust(), authority.issue(NAME, |_| {}));
    set_common_settings(&format!(
        "{trust} {own} tls.server_name={NAME} tls.client_certificates=require"
    ));
}
