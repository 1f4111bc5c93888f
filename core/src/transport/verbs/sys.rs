//! The binding, named here alone, and how its calls report failure.

use std::io;
use std::ptr::NonNull;

// With both features on, the other's static libraries would shadow rdma-core at link time.
#[cfg(feature = "rdma-dlopen")]
pub(super) use rdma_mummy_sys::*;
#[cfg(not(feature = "rdma-dlopen"))]
pub(super) use rdma_sys::{___ibv_query_port as ibv_query_port, *};

/// For calls that return -1 and set `errno`, or return the error number with either sign.
pub(super) fn status(code: libc::c_int) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(code)) }
}

pub(super) fn failure(code: libc::c_int) -> io::Error {
    if code == -1 { io::Error::last_os_error() } else { io::Error::from_raw_os_error(code.abs()) }
}

/// For calls that return null and set `errno`.
pub(super) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// The binding lacks it, so it is looked up in the library that the binding has loaded.
///
/// # Safety
///
/// `id` must be valid.
#[cfg(feature = "rdma-dlopen")]
#[allow(unsafe_code)]
pub(super) unsafe fn rdma_notify(id: *mut rdma_cm_id, event: ibv_event_type) -> libc::c_int {
    type Notify = unsafe extern "C" fn(*mut rdma_cm_id, ibv_event_type) -> libc::c_int;
    // SAFETY: the id shows that the library is loaded, and that is the function's type in it.
    unsafe {
        let library = libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let found = NonNull::new(library).and_then(|library| {
            NonNull::new(libc::dlsym(library.as_ptr(), c"rdma_notify".as_ptr()))
        });
        found.map_or(libc::ENOSYS, |notify| {
            std::mem::transmute::<NonNull<libc::c_void>, Notify>(notify)(id, event)
        })
    }
}
