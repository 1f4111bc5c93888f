//! What an open connection has come to, and the device that carries it.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rdma::{self, Identity};
use crate::base::millis;
use crate::transport::{Port, Terms};
use crate::{ConnId, Endpoint};

/// One side's view of a connection. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Connection {
    /// The version of the wire format that both sides speak.
    pub wire_version: u8,
    /// The lower of the two sides' `connection.small_message`.
    pub small_message: usize,
    /// The longest message that this side can send.
    pub max_message: usize,
    /// Whether the peer lets this side read its windows.
    pub can_read: bool,
    /// The room for sending, as in [`stats::Connection`](crate::stats::Connection).
    pub credits: u64,
    /// The time between this side's heartbeats, over RDMA.
    pub heartbeat_ms: Option<u64>,
    /// Present over RDMA.
    pub device: Option<Device>,
}

/// The RDMA device at one end of a connection. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Device {
    /// Such as `mlx5_0`.
    pub name: String,
    /// The number of the port.
    pub port: u8,
    /// `InfiniBand`, `RoCE` or `iWARP`.
    pub kind: String,
    /// The kernel's driver.
    pub driver: String,
    /// The firmware's version, or `none`.
    pub firmware: String,
    /// The most payload that the port puts in a packet.
    pub port_mtu: usize,
    /// The same for this connection. iWARP leaves that to TCP.
    pub path_mtu: Option<usize>,
    /// The most that a request carries in itself.
    pub inline: usize,
    /// Whether it has atomic operations.
    pub has_atomics: bool,
}

/// Describes a connection, if it is open. This blocks briefly.
pub fn describe(endpoint: &Endpoint, conn: ConnId) -> Option<Connection> {
    let found = &endpoint.connections.slots[endpoint.connections.find(conn)?];
    found.link.as_ref()?;
    let Terms { version, small_message, max_send, can_lend, can_read, .. } = found.terms;
    let port = endpoint.control.commands.ask(move |controller| controller.port_of(conn.serial()));
    let counted = endpoint.stats().snapshot().workers.pop()?.connections;
    let device = port.ok()?.map(Device::from_port);
    let heartbeat = millis(endpoint.shared().local.settings.heartbeat);
    Some(Connection {
        wire_version: version,
        small_message,
        max_message: if can_lend { max_send } else { small_message },
        can_read,
        credits: counted.iter().find(|counted| counted.id == conn.serial())?.credits,
        heartbeat_ms: device.is_some().then_some(heartbeat),
        device,
    })
}

impl Device {
    fn from_port(port: Port) -> Self {
        let Port { device: name, number, mtu, path_mtu, inline, has_atomics } = port;
        let card = Path::new(rdma::CARDS).join(&name);
        let Identity { driver, firmware } = Identity::of(&card);
        let kind = rdma::kind_of(&card, &card.join(format!("ports/{number}"))).to_owned();
        let (port, port_mtu) = (number, mtu);
        Self { name, port, kind, driver, firmware, port_mtu, path_mtu, inline, has_atomics }
    }
}
