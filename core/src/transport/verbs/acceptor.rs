//! A listening id, which is made anew when its address moves to another device.

use std::net::SocketAddr;

use super::channel::Channel;
use super::cm::{CmEvent, CmId};
use super::setup::Setup;
use super::sys::rdma_cm_event_type as kind;
use crate::transport::{self, Setup as _};
use crate::{Error, Result};

const BACKLOG: i32 = 1024;

pub(super) struct Acceptor {
    /// `None` while no device has the address.
    id: Option<CmId>,
    /// With the port that was chosen for port 0.
    pub(super) address: SocketAddr,
    token: u64,
    setup: Setup,
}

impl Acceptor {
    pub(super) fn new(setup: &Setup, address: SocketAddr, token: u64) -> Result<Self> {
        let mut acceptor = Self { id: None, address, token, setup: setup.clone() };
        acceptor.listen().map(|()| acceptor)
    }

    fn listen(&mut self) -> Result<()> {
        let (id, address) = (self.setup.create_id(self.token)?, self.address);
        id.listen(address, BACKLOG).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EADDRINUSE) => Error::AddressInUse(format!(
                "another listener has rdma://{address}; stop it, or choose another port"
            )),
            Some(libc::ENODEV | libc::EADDRNOTAVAIL) => Error::Invalid(format!(
                "no RDMA device here has the address {}; use one that has, or 0.0.0.0",
                address.ip()
            )),
            _ => Error::os(format_args!("listen at rdma://{address}"), cause),
        })?;
        self.address.set_port(id.local_address().unwrap_or(address).port());
        self.id = Some(id);
        Ok(())
    }
}

impl transport::Acceptor for Acceptor {
    fn accept(&mut self, token: u64) -> Result<Option<Box<dyn transport::Channel>>> {
        let event = self.setup.take_event(self.token);
        let loses_address = |event: &CmEvent| {
            matches!(
                event.kind,
                kind::RDMA_CM_EVENT_ADDR_CHANGE | kind::RDMA_CM_EVENT_DEVICE_REMOVAL
            )
        };
        if event.as_ref().is_some_and(loses_address) {
            tracing::warn!(address = %self.address, "a listener has lost its device, and will listen again");
            self.id = None;
        }
        if self.id.is_none() {
            self.setup.check_host().and_then(|()| self.listen())?;
            tracing::info!(address = %self.address, "listening again");
        }
        let channel = event.and_then(|event| Channel::incoming(&self.setup, event, token));
        Ok(channel.map(|channel| Box::new(channel) as _))
    }
}
