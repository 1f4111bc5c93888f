//! The devices that librdmacm has open, and letting go of one that is removed.
//!
//! Linux ends the removal of a software device only once every process has closed it. librdmacm
//! opens all devices, and closes one when a new list finds it gone and no older list or id has it.
//!
//! Invariant: a [`Device`] holds a list that has its context, which keeps that open.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, mem};

use rustix::fs::{Mode, OFlags};
use rustix::io::DupFlags;
use sidelane_polling::fork::PerProcess;

use super::fork::with_library;
use super::sys::{self, created};
use crate::base::lock;

/// Those that the last [`survey`] found.
static PRESENT: PerProcess<Mutex<Vec<Arc<Device>>>> = PerProcess::new(Mutex::default);

/// One answer of `rdma_get_devices`.
struct List(NonNull<*mut sys::ibv_context>);

// SAFETY: nothing writes to it, and librdmacm frees it under a lock of its own.
unsafe impl Send for List {}
// SAFETY: as above.
unsafe impl Sync for List {}

impl List {
    fn new() -> io::Result<Self> {
        // SAFETY: the count is written during the call only.
        with_library(|| created(unsafe { sys::rdma_get_devices(&mut 0) })).map(Self)
    }

    fn contexts(&self) -> impl Iterator<Item = NonNull<sys::ibv_context>> {
        // SAFETY: the list ends with a null.
        (0..).map_while(|at| NonNull::new(unsafe { self.0.add(at).read() }))
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list came from `rdma_get_devices`.
        with_library(|| unsafe { sys::rdma_free_devices(self.0.as_ptr()) });
    }
}

/// Keeps librdmacm's context for one device open. All that is made on the device holds this.
pub(super) struct Device {
    context: NonNull<sys::ibv_context>,
    /// The latest that has it. An older one would keep other devices open after they have gone.
    list: Mutex<Arc<List>>,
    is_gone: AtomicBool,
}

// SAFETY: a context may be used from any thread, and from several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// # Safety
    ///
    /// `context` must be open. In a forked child it need not be librdmacm's own.
    pub(super) unsafe fn of(context: *mut sys::ibv_context) -> io::Result<Arc<Self>> {
        survey()?;
        // SAFETY: both are open.
        let is_same =
            |ours: &&Arc<Self>| unsafe { ours.context.as_ref().device == (*context).device };
        let found = lock(PRESENT.get()).iter().find(is_same).cloned();
        found.ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// Whether a [`survey`] has missed it.
    pub(super) fn is_gone(&self) -> bool {
        self.is_gone.load(Ordering::Relaxed)
    }
}

impl Drop for Device {
    /// librdmacm ignores a list of no devices, and so closes the last one only when another comes.
    /// Until then, its descriptors are pointed at something on which every command fails.
    fn drop(&mut self) {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let Some(Ok(inert)) = is_none_left().then(|| rustix::fs::open("/", flags, Mode::empty()))
        else {
            return;
        };
        // SAFETY: `list` still keeps the context open.
        let context = unsafe { self.context.as_ref() };
        for number in [context.cmd_fd, context.async_fd].into_iter().filter(|number| *number >= 0) {
            // SAFETY: the context owns it, and it stays open for the context to close.
            let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
            let _ = rustix::io::dup3(&inert, &mut descriptor, DupFlags::CLOEXEC);
        }
    }
}

/// Finds which devices have come and gone. Fails with `ENODEV` if there are none.
pub(super) fn survey() -> io::Result<()> {
    let mut present = lock(PRESENT.get());
    let list = match List::new() {
        Ok(list) => Some(Arc::new(list)),
        Err(_) if !present.is_empty() && is_none_left() => None,
        // A want of descriptors, say, tells nothing about the devices.
        Err(cause) => return Err(cause),
    };
    let mut missed = mem::take(&mut *present);
    for (list, context) in list.iter().flat_map(|list| list.contexts().map(move |it| (list, it))) {
        let known = missed.extract_if(.., |device| device.context == context).next();
        let fresh = || Device { context, list: list.clone().into(), is_gone: false.into() };
        let device = known.unwrap_or_else(|| Arc::new(fresh()));
        *lock(&device.list) = list.clone();
        present.push(device);
    }
    missed.iter().for_each(|device| device.is_gone.store(true, Ordering::Relaxed));
    if present.is_empty() { Err(io::Error::from_raw_os_error(libc::ENODEV)) } else { Ok(()) }
}

/// By libibverbs, which tells an empty list from a failure.
fn is_none_left() -> bool {
    let mut count = 0;
    // SAFETY: `count` is written during the call only, and the list is freed once.
    with_library(|| unsafe {
        let list = created(sys::ibv_get_device_list(&raw mut count));
        list.map(|list| sys::ibv_free_device_list(list.as_ptr())).is_ok() && count == 0
    })
}
