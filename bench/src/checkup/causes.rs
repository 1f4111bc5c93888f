//! What most likely lies behind a failure, and how to mend it.

use sidelane::{Address, CloseReason, Error, Fallback, Peer, Transport};

use super::client::Trouble;
use super::plan::Plan;
use super::report::{Status, Step};

const LIFT_MEMLOCK: &str =
    "ulimit -l unlimited (LimitMEMLOCK=infinity, docker run --ulimit memlock=-1)";
const ONE_MTU: &str = "sudo ip link set INTERFACE mtu 4200, on both hosts and every switch between";

pub(super) fn remedy_for_connecting(trouble: &Trouble, address: &Address) -> Option<String> {
    let (Trouble::Closed(reason), text) = (trouble, trouble.to_string()) else { return None };
    Some(match reason {
        CloseReason::NoListener => format!("run `sidelane bench serve {address}` on that host"),
        CloseReason::Failed(Error::Host(_)) if text.contains("memlock") => LIFT_MEMLOCK.to_owned(),
        CloseReason::Unavailable(_) if text.contains("memlock") => {
            format!("on the server, {LIFT_MEMLOCK}")
        }
        CloseReason::Unreachable(_) | CloseReason::TimedOut(_) if address.port().is_some() => {
            "run `sidelane doctor` on both hosts; a firewall must pass UDP port 4791 for RoCE"
                .to_owned()
        }
        _ => return None,
    })
}

/// What `auto://` has come to, and why it has come to nothing better.
pub(super) fn explain_choice(peer: &Peer) -> Vec<Step> {
    if peer.address.transport() != Transport::Auto {
        return Vec::new();
    }
    let explain = |fallback: &Fallback| match fallback.is_expected() {
        true => Step::new(Status::Ok, "fallback", fallback),
        false => Step {
            remedy: Some(format!(
                "mend that, or take {} out of auto.transports",
                fallback.transport
            )),
            ..Step::new(Status::Warning, "fallback", fallback)
        },
    };
    let chosen =
        Step::new(Status::Ok, "transport", format!("auto:// has chosen {}", peer.transport));
    [chosen].into_iter().chain(peer.fallbacks.iter().map(explain)).collect()
}

/// A path that carries short packets and loses full ones has a lower MTU than its ends.
pub(super) fn remedy_for_step(trouble: &Trouble, plan: &Plan<'_>) -> Option<String> {
    let path_mtu = plan.client.connection.device.as_ref()?.path_mtu?;
    let Trouble::At(size, trouble) = trouble else { return None };
    let is_lost =
        matches!(**trouble, Trouble::Silence(_) | Trouble::Closed(CloseReason::PeerLost(_)));
    (is_lost && (512..=path_mtu + 1).contains(size))
        .then(|| format!("shorter packets arrive, so suspect a switch's MTU: {ONE_MTU}"))
}

/// On RoCE, a connection takes its client's MTU, whatever the server's is.
pub(super) fn compare_mtus(plan: &Plan<'_>) -> Option<Step> {
    let [ours, theirs] = [plan.client, plan.server].map(|side| side.connection.device.as_ref());
    let (ours, theirs) = (ours?, theirs?);
    let (path, client, server) = (ours.path_mtu?, ours.port_mtu, theirs.port_mtu);
    let differ =
        format!("the MTUs differ: the client's port has {client}, and the server's {server}");
    let (status, detail) = if path > server {
        (Status::Error, format!("{differ}, so packets above {server} bytes would be lost"))
    } else if client != server && ours.kind == "RoCE" {
        (Status::Warning, format!("{differ}, so a connection the other way would lose packets"))
    } else {
        return Some(Step::new(Status::Ok, "path mtu", format!("both ports take {path} bytes")));
    };
    Some(Step { remedy: Some(ONE_MTU.to_owned()), ..Step::new(status, "path mtu", detail) })
}
