//! The kernel's news of removed devices. The connection manager tells only ids that are bound to
//! one, which a listener at every address is not, and an endpoint may have no id at all.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::base::Watched;

/// The kernel's own events, as opposed to udev's.
const KERNEL_GROUP: u32 = 1;

pub(super) struct Hotplug(Watched<OwnedFd>);

impl Hotplug {
    /// `epoll` reports `token` for as long as there is news.
    pub(super) fn watch(epoll: &Arc<OwnedFd>, token: u64) -> std::io::Result<Self> {
        let (family, flags) =
            (AddressFamily::NETLINK, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        let socket =
            rustix::net::socket_with(family, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        Ok(Self(Watched::new(epoll, Arc::new(socket), token, EventFlags::IN)?))
    }

    /// Takes one piece of news, and says whether an RDMA device may have gone.
    pub(super) fn tells_of_removal(&self) -> bool {
        // It begins with the action and the path in sysfs, and the rest is cut off.
        let mut news = [0; 512];
        match rustix::net::recv(&*self.0, &mut news, RecvFlags::empty()) {
            Ok((len, _)) => {
                let news = String::from_utf8_lossy(&news[..len]);
                news.starts_with("remove@") && news.contains("/infiniband")
            }
            // Some news was lost.
            Err(cause) => cause == Errno::NOBUFS,
        }
    }
}
