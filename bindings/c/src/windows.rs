//! This side's windows.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::slice;

use sidelane::Rights;

use crate::arguments::{Data, Out, check_array, flags, required};
use crate::endpoint::{Endpoint, Records, on_endpoint};
use crate::failure::{Failed, Result, free, guard};
use crate::ids::conn_id;

const RIGHT_READ: u64 = 1;
const RIGHT_WRITE: u64 = 2;
const RIGHT_ATOMIC: u64 = 4;
const RIGHTS: [(u64, Rights); 3] =
    [(RIGHT_READ, Rights::READ), (RIGHT_WRITE, Rights::WRITE), (RIGHT_ATOMIC, Rights::ATOMIC)];

pub struct Window(pub sidelane::Window);

fn rights_from(bits: u32) -> Result<Rights> {
    flags(bits.into(), RIGHTS.map(|(bit, _)| bit), "rights")?;
    let named = RIGHTS.into_iter().filter(|(bit, _)| u64::from(bits) & bit != 0);
    Ok(named.fold(Rights::NONE, |all, (_, right)| all | right))
}

pub fn bits_of(rights: Rights) -> u32 {
    RIGHTS.into_iter().filter(|(_, right)| rights.contains(*right)).map(|(bit, _)| bit as u32).sum()
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_window_new(size: usize, rights: u32, window: Out<Box<Window>>) -> c_int {
    let make = || Ok(Box::new(Window(sidelane::Window::new(size, rights_from(rights)?)?)));
    guard(|| window.fill("window", make))
}

pub type ReleaseFn = extern "C" fn(user: *mut c_void);

/// Memory that the caller has given up until it is released.
struct Adopted {
    start: *mut u8,
    size: usize,
    release: Option<ReleaseFn>,
    user: *mut c_void,
}

// SAFETY: the header says that it may be released on any thread.
unsafe impl Send for Adopted {}

impl AsMut<[u8]> for Adopted {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: it is not null, and the caller has given it up.
        unsafe { slice::from_raw_parts_mut(self.start, self.size) }
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            release(self.user);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_window_adopt(
    memory: *mut c_void,
    size: usize,
    rights: u32,
    release: Option<ReleaseFn>,
    user: *mut c_void,
    window: Out<Box<Window>>,
) -> c_int {
    let make = || {
        let (start, rights) = (memory.cast::<u8>(), rights_from(rights)?);
        check_array(start, size.max(1), "memory")?;
        match sidelane::Window::adopt(Adopted { start, size, release, user }, rights) {
            Ok(window) => Ok(Box::new(Window(window))),
            Err(mut refused) => {
                refused.buf.release = None;
                Err(Failed::from(refused.error))
            }
        }
    };
    guard(|| window.fill("window", make))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_window_free(window: Option<Box<Window>>) {
    free(window);
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_window_size(window: Option<&Window>) -> usize {
    window.map_or(0, |window| window.0.size())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_window_read(
    window: Option<&Window>,
    offset: usize,
    into: *mut c_void,
    size: usize,
) -> c_int {
    guard(|| {
        check_array(into.cast::<u8>(), size, "into")?;
        let start = NonNull::new(into.cast()).unwrap_or(NonNull::dangling());
        // SAFETY: it comes with its size, and is only written.
        let into = unsafe { slice::from_raw_parts_mut(start.as_ptr(), size) };
        Ok(required(window, "window")?.0.read(offset, into)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_window_write(
    window: Option<&Window>,
    offset: usize,
    data: Data,
    size: usize,
) -> c_int {
    // SAFETY: it comes with its size.
    guard(|| Ok(required(window, "window")?.0.write(offset, unsafe { data.get(size, "data") }?)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_window_fetch_add(
    window: Option<&Window>,
    offset: usize,
    add: u64,
    previous: Out<u64>,
) -> c_int {
    guard(|| previous.offer(required(window, "window")?.0.fetch_add(offset, add)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_window_compare_swap(
    window: Option<&Window>,
    offset: usize,
    expected: u64,
    desired: u64,
    previous: Out<u64>,
) -> c_int {
    guard(|| previous.offer(required(window, "window")?.0.compare_swap(offset, expected, desired)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_send_window(
    endpoint: Option<&Endpoint>,
    conn: u64,
    window: Option<&Window>,
    header: Data,
    header_size: usize,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let header = unsafe { header.get(header_size, "header") }?;
        Ok(core.send_window(conn_id(conn)?, &required(window, "window")?.0, header)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_revoke(
    endpoint: Option<&Endpoint>,
    window: Option<&Window>,
    token: u64,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        let Window(window) = required(window, "window")?;
        core.revoke(window)?;
        endpoint.records.borrow_mut().revocations.push((window.clone(), token));
        Ok(())
    })
}

impl Records {
    /// Gives the token of the window's oldest revocation.
    pub fn end_revocation(&mut self, window: &sidelane::Window) -> u64 {
        let at = self.revocations.iter().position(|(revoked, _)| revoked == window);
        self.revocations.remove(at.expect("each revocation is recorded")).1
    }
}
