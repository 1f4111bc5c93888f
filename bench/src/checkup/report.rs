//! A checkup's outcome, as text and as JSON.

use std::fmt;

use serde::Serialize;
use sidelane::doctor::Device;

use super::protocol::{Host, Side};
use crate::report::units::{plain, size};

/// What [`check_up`](crate::check_up) found. It shows as lines of text, and serialises.
#[derive(Debug, Serialize)]
pub struct Checkup {
    pub(super) address: String,
    pub(super) client: Known,
    /// An older server does not describe itself.
    pub(super) server: Option<Side>,
    pub(super) steps: Vec<Step>,
}

/// How much is known of the client.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub(super) enum Known {
    Unconnected(Host),
    Connected(Box<Side>),
}

#[derive(Debug, Serialize)]
pub(super) struct Step {
    pub(super) severity: Status,
    pub(super) subject: &'static str,
    pub(super) detail: String,
    pub(super) remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Skipped,
    Warning,
    Error,
}

impl Step {
    pub(super) fn new(severity: Status, subject: &'static str, detail: impl fmt::Display) -> Self {
        Self { severity, subject, detail: detail.to_string(), remedy: None }
    }
}

impl Checkup {
    /// The first step that failed, and why.
    pub fn fault(&self) -> Option<String> {
        let failed = self.steps.iter().find(|step| step.severity == Status::Error)?;
        Some(format!("{}: {}", failed.subject, plain(&failed.detail)))
    }
}

impl fmt::Display for Checkup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Much of the text is the server's.
        let mut line = |status: &str, subject: &str, text: &str| {
            writeln!(f, "{status:8}{subject:13}{}", plain(text))
        };
        let client = match &self.client {
            Known::Unconnected(host) => line("", "client", &show_host(host)).map(|()| None)?,
            Known::Connected(side) => Some(&**side),
        };
        for (whose, side) in [("client", client), ("server", self.server.as_ref())] {
            let Some(Side { host, connection, .. }) = side else { continue };
            line("", whose, &show_host(host))?;
            connection.device.iter().try_for_each(|device| line("", "", &show_device(device)))?;
        }
        client.iter().try_for_each(|side| line("", "negotiated", &show_terms(side)))?;
        for Step { severity, subject, detail, remedy } in &self.steps {
            line(["ok", "skipped", "warning", "error"][*severity as usize], subject, detail)?;
            remedy.iter().try_for_each(|remedy| line("", "", &format!("fix: {remedy}")))?;
        }
        Ok(())
    }
}

fn show_host(Host { version, kernel, machine }: &Host) -> String {
    format!("sidelane {version} on Linux {kernel}, {machine}")
}

fn show_device(device: &Device) -> String {
    let Device { name, port, kind, driver, firmware, port_mtu, inline, .. } = device;
    format!(
        "{name} port {port}: {kind}, driver {driver}, firmware {firmware}, MTU {port_mtu}, \
         {inline} bytes inline"
    )
}

fn show_terms(Side { connection: terms, .. }: &Side) -> String {
    let room = match terms.device {
        Some(_) => format!("credit to send {} packets", terms.credits),
        None => format!("room for {}", size(terms.credits as usize)),
    };
    let (small, largest) = (size(terms.small_message), size(terms.max_message));
    format!(
        "wire version {}, small message {small}, largest message {largest}, {room}",
        terms.wire_version
    )
}
