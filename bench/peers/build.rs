//! Supplies what the peers take from outside their source: the payload code and their versions.

use std::path::Path;
use std::{env, fs};

const SOURCE: &str = "../src/payload.rs";

fn main() {
    share_payload_code();
    println!("cargo::rerun-if-changed=Cargo.lock");
    let lock = fs::read_to_string("Cargo.lock").expect("the lock file can be read");
    for (name, variable) in [("iceoryx2", "ICEORYX2_VERSION"), ("omq-tokio", "OMQ_TOKIO_VERSION")] {
        let entry = lock.split_once(&format!("name = \"{name}\"\n")).expect("it is locked").1;
        println!("cargo::rustc-env={variable}={}", entry.split('"').nth(1).unwrap_or("unknown"));
    }
}

/// Every contestant does the same work as `sidelane bench`. Items that need the library are left
/// out, because depending on it would rebuild the peers at its every change.
fn share_payload_code() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let source = fs::read_to_string(SOURCE).expect("the payload code can be read");
    let mut items: Vec<String> = Vec::new();
    for paragraph in source.split_inclusive("\n\n") {
        match items.last_mut() {
            Some(item) if paragraph.starts_with(' ') => item.push_str(paragraph),
            _ => items.push(paragraph.to_owned()),
        }
    }
    items.retain(|item| !["//!", "sidelane::", "#[cfg(test)]"].iter().any(|s| item.contains(s)));
    let target = Path::new(&env::var("OUT_DIR").expect("Cargo sets it")).join("payload.rs");
    fs::write(target, items.concat().replace("pub(crate)", "pub")).expect("it can be written");
}
