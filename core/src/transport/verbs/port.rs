//! What the driver says of a connection's port and queue pair.
//!
//! Invariant: it runs on the control thread, which alone destroys an id's queue pair.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem;
use std::ptr::NonNull;

use super::cm::CmId;
use super::sys::{self, ibv_qp_attr_mask as mask, status};
use crate::transport::Port;

/// `None` once the queue pair or the device has gone.
pub(super) fn port_of(id: &CmId) -> Option<Port> {
    // SAFETY: the id is valid, and so are its queue pair and that one's context: see the invariant.
    // Zero is valid for all the attributes, and the device's name is a C string.
    unsafe {
        let (qp, number) = (NonNull::new((*id.as_ptr()).qp)?.as_ptr(), (*id.as_ptr()).port_num);
        let (context, wanted) = ((*qp).context, mask::IBV_QP_PATH_MTU | mask::IBV_QP_CAP);
        let (mut card, mut port, mut path, mut made) = mem::zeroed();
        status(sys::ibv_query_device(context, &raw mut card)).ok()?;
        status(sys::ibv_query_port(context, number, &raw mut port)).ok()?;
        status(sys::ibv_query_qp(qp, &raw mut path, wanted.0 as _, &raw mut made)).ok()?;
        let device = &*(*context).device;
        let is_iwarp = device.transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        Some(Port {
            device: CStr::from_ptr(device.name.as_ptr()).to_string_lossy().into_owned(),
            number,
            mtu: 128 << port.active_mtu,
            path_mtu: (!is_iwarp).then(|| 128 << path.path_mtu),
            inline: made.cap.max_inline_data as usize,
            has_atomics: card.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
        })
    }
}
