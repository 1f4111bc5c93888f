//! Whether this process can use TCP, and what the kernel's limits leave of it.

use super::Findings;
use super::host::{number, text};
use crate::config::Settings;
use crate::transport::tcp;

/// What a 10 Gbit/s link holds in a round trip of 1 ms, rounded down.
const AMPLE_BUFFER: usize = 1 << 20;

pub(super) fn examine(findings: &mut Findings, settings: &Settings) {
    if let Err(cause) = tcp::try_a_socket(settings) {
        let remedy = "allow the address family AF_INET (RestrictAddressFamilies= in systemd)";
        return findings.warn("tcp", format_args!("tcp:// cannot be used: {cause}"), remedy);
    }
    let timeout = settings.tcp_timeout;
    findings.fine(
        "tcp",
        format_args!("tcp:// can be used, and gives up on a silent host after {timeout:?}"),
    );
    for name in ["tcp_rmem", "tcp_wmem"] {
        let sizes = text(format!("/proc/sys/net/ipv4/{name}"));
        let most = sizes.split_whitespace().nth(2).and_then(|most| most.parse().ok());
        if let Some(most @ ..AMPLE_BUFFER) = most {
            findings.warn(
                "tcp buffers",
                format_args!(
                    "net.ipv4.{name} lets a socket hold {most} bytes, which slows large messages"
                ),
                format_args!("sysctl -w net.ipv4.{name}='4096 131072 4194304'"),
            );
        }
    }
    let wanted = settings.pending_requests.min(tcp::BACKLOG);
    if let Some(most) = number("/proc/sys/net/core/somaxconn").filter(|most| *most < wanted) {
        findings.warn(
            "tcp backlog",
            format_args!(
                "net.core.somaxconn is {most}, so in a rush further clients wait a second or more"
            ),
            format_args!("sysctl -w net.core.somaxconn={}", tcp::BACKLOG),
        );
    }
}
