//! An application's handle to a listener.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listen::{Endpoints, Server};
use super::{Commands, EndpointRef};
use crate::config::Settings;
use crate::wire::pattern::Pattern;
use crate::{Address, Error, Hello, ListenOptions, Policy, Result, Transport};

/// How often a successor asks for its predecessor's address.
const RETRY: Duration = Duration::from_millis(5);

/// A handle to a listener, which lives until it is closed or its endpoints are dropped.
#[derive(Clone, derive_more::PartialEq, derive_more::Debug)]
#[debug("Listener({address:?})")]
pub struct Listener {
    pub(crate) serial: u64,
    pub(crate) address: Address,
    #[partial_eq(skip)]
    pub(crate) commands: Arc<Commands>,
}

impl Eq for Listener {}

/// `[tls]` has no effect on a plain meeting, which is easily overlooked.
fn check_meeting(settings: &Settings) -> Result<()> {
    const PLAIN: &str = "auto:// meets over plain TCP, which is neither authenticated nor \
                         encrypted; put \"tls\" in place of \"tcp\" in auto.transports";
    if settings.meeting_transport() == Transport::Tls || settings.tls_certificate.is_none() {
        return Ok(());
    }
    if settings.tls_client_certificates == Policy::Require {
        return Err(Error::Invalid(format!("tls.client_certificates is \"require\", but {PLAIN}")));
    }
    tracing::warn!(target: "sidelane::tls", "tls.certificate is set, but {PLAIN}");
    Ok(())
}

impl Listener {
    /// There is at least one endpoint. The first one's settings decide who is admitted.
    pub(crate) fn open(
        endpoints: &[Arc<EndpointRef>],
        address: &str,
        options: &ListenOptions,
    ) -> Result<Self> {
        let (commands, settings) =
            (&endpoints[0].queues.commands, endpoints[0].local.settings.clone());
        let address = commands.realm.parse_to_listen(address)?;
        if address.transport() == Transport::Auto {
            check_meeting(&settings)?;
        }
        Hello::check_len(options.pattern.len())?;
        if options.pattern.len() != options.mask.len() {
            return Err(Error::Invalid(
                "a listener's pattern and mask must be of one length".into(),
            ));
        }
        let pattern = Pattern::for_service(address.service(), &options.pattern, &options.mask);
        let server = Server::Endpoints(Endpoints {
            all: endpoints.to_vec(),
            spread: options.spread,
            turn: 0,
        });
        let listen = commands.prepare_listen(address, pattern, settings, server)?;
        let start = Instant::now();
        // Nothing would happen in a simulation meanwhile.
        let patience =
            if commands.realm.is_simulated() { Duration::ZERO } else { options.patience };
        loop {
            match commands.listen(listen.clone()) {
                Err(Error::AddressInUse(_)) if start.elapsed() < patience => {
                    std::thread::sleep(RETRY);
                }
                outcome => return outcome,
            }
        }
    }

    /// Where clients can connect, with the port that was chosen for port 0.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Stops listening, and blocks until the address is free. Connections, and requests that were
    /// already made, carry on.
    pub fn close(&self) {
        let serial = self.serial;
        let _ = self.commands.ask(move |controller| controller.close_listener(serial));
    }
}
