//! What `auto://` can choose from on this host.

use super::{Findings, Severity, host, rdma, tls};
use crate::Transport;
use crate::config::Settings;
use crate::transport::{UPGRADES, not_built};

/// It comes after the checks of RDMA, whose outcome it reads.
pub(super) fn examine(findings: &mut Findings, settings: &Settings) {
    let meeting = settings.meeting_transport();
    if let Some(why) = not_built(meeting) {
        let remedy = "use a build that has it, or change auto.transports";
        return findings.warn("auto", format_args!("auto:// cannot be used: {why}"), remedy);
    }
    let has_files = tls::has_files(settings);
    if meeting == Transport::Tls && !has_files {
        let remedy = "set tls.certificate to listen, and tls.authority to dial";
        return findings.warn("auto", "auto:// meets over tls, but [tls] names no file", remedy);
    }
    let has_rdma =
        findings.0.iter().any(|it| (it.subject, it.severity) == ("connection", Severity::Fine));
    let listed =
        UPGRADES.into_iter().chain([meeting]).filter(|it| settings.auto_transports.contains(it));
    let (usable, lacking): (Vec<_>, Vec<_>) =
        listed.partition(|it| *it != Transport::Rdma || has_rdma);
    let names = Vec::from_iter(usable.iter().map(Transport::to_string)).join(", then ");
    let remedy = "mend what is said of RDMA above, or change auto.transports";
    if usable.is_empty() {
        findings.warn("auto", "auto:// has only rdma listed, which does not work here", remedy);
    } else if !lacking.is_empty() && !host::entries(rdma::CARDS).is_empty() {
        let detail = format_args!("auto:// may pass over this host's card, and use {names}");
        findings.warn("auto", detail, remedy);
    } else {
        let aside = if has_files && meeting == Transport::Tcp { " without [tls]" } else { "" };
        let detail = format_args!("auto:// meets over {meeting}{aside}, and can use {names}");
        findings.fine("auto", detail);
    }
}
