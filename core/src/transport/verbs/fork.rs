//! Devices for a forked child whose parent has used RDMA.
//!
//! librdmacm opens each device once, and a child inherits those contexts. They are of no use to it:
//! the kernel refuses some of its commands on them, and a card's doorbells are not mapped.
//!
//! Invariant: a context that is opened here is never closed.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::{io, ptr};

use sidelane_mempool::fork::hold_off;
use sidelane_polling::fork::{Origin, PerProcess};

use super::sys::{self, created};
use crate::base::lock;

/// The process in which librdmacm opened the devices.
static OPENER: OnceLock<Origin> = OnceLock::new();
/// The address of this process's context for each inherited one.
static REOPENED: PerProcess<Mutex<HashMap<usize, usize>>> = PerProcess::new(Mutex::default);

/// Makes a call that takes librdmacm's lock, which a fork meanwhile would leave held in the child.
pub(super) fn with_library<T>(call: impl FnOnce() -> T) -> T {
    let here = Origin::here();
    hold_off(|| {
        OPENER.get_or_init(|| here);
        call()
    })
}

/// The context in which this process can make objects for the device of `context`.
///
/// # Safety
///
/// `context` must be open.
pub(super) unsafe fn usable(context: *mut sys::ibv_context) -> io::Result<*mut sys::ibv_context> {
    if OPENER.get().is_none_or(|opener| !opener.is_inherited()) {
        return Ok(context);
    }
    let mut reopened = lock(REOPENED.get());
    let known = reopened.get(&context.addr());
    // A context of a device that was added later can have the address of a removed one's.
    if let Some(own) = known.map(|own| ptr::with_exposed_provenance_mut::<sys::ibv_context>(*own))
        // SAFETY: both are open.
        && unsafe { (*own).device == (*context).device }
    {
        return Ok(own);
    }
    // SAFETY: an open context keeps its device.
    let own =
        with_library(|| created(unsafe { sys::ibv_open_device((*context).device) }))?.as_ptr();
    reopened.extend([context, own].map(|known| (known.addr(), own.expose_provenance())));
    Ok(own)
}
