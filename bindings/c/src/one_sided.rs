//! Reads, writes, atomics and scattered transfers on a peer's window.

use std::ffi::c_int;

use sidelane::{Error, RemoteWindow};

use crate::arguments::{Data, Out, array, required};
use crate::buffer::{Offered, hand_over};
use crate::endpoint::{Core, Endpoint, on_endpoint};
use crate::failure::{Result, free, guard};
use crate::windows::{Window, bits_of};

#[derive(Clone, Copy)]
pub struct Remote(pub RemoteWindow);

#[unsafe(no_mangle)]
extern "C" fn sidelane_remote_copy(remote: Option<&Remote>, copy: Out<Box<Remote>>) -> c_int {
    guard(|| copy.fill("copy", || Ok(Box::new(*required(remote, "remote")?))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_remote_free(remote: Option<Box<Remote>>) {
    free(remote);
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_remote_size(remote: Option<&Remote>) -> usize {
    remote.map_or(0, |remote| remote.0.size())
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_remote_rights(remote: Option<&Remote>) -> u32 {
    remote.map_or(0, |remote| bits_of(remote.0.rights()))
}

fn on_remote(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    body: impl FnOnce(&mut Core, &RemoteWindow) -> Result,
) -> c_int {
    on_endpoint(endpoint, |_, core| body(core, &required(remote, "remote")?.0))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_read(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    size: usize,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        let into = core.alloc(size)?;
        Ok(core.read(remote, offset, into, token).map_err(Error::from)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_write(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    data: Data,
    size: usize,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        // SAFETY: it comes with its size.
        let data = unsafe { data.get(size, "data") }?;
        let mut copy = core.alloc(size)?;
        copy.copy_from_slice(data);
        Ok(core.write(remote, offset, copy, token).map_err(Error::from)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_write_buffer(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    buffer: Offered,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        hand_over!(buffer, |from| core.write(remote, offset, from, token))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_write_buffer_with_notice(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    buffer: Offered,
    notice: u32,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        hand_over!(buffer, |from| core.write_notify(remote, offset, from, notice, token))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_fetch_add(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    add: u64,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| Ok(core.fetch_add(remote, offset, add, token)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_compare_swap(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    offset: usize,
    expected: u64,
    desired: u64,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        Ok(core.compare_swap(remote, offset, expected, desired, token)?)
    })
}

#[repr(C)]
pub struct Piece {
    local: usize,
    remote: usize,
    size: usize,
}

/// # Safety
///
/// Unless it is null, `pieces` has `count` of them.
unsafe fn translate(pieces: *const Piece, count: usize) -> Result<Vec<sidelane::Piece>> {
    // SAFETY: the caller vouches for it.
    let pieces = unsafe { array(pieces, count, "pieces") }?.iter();
    Ok(pieces
        .map(|&Piece { local, remote, size }| sidelane::Piece { local, remote, len: size })
        .collect())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_read_many(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    local: Option<&Window>,
    pieces: *const Piece,
    count: usize,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        // SAFETY: they come with their count.
        let pieces = unsafe { translate(pieces, count) }?;
        Ok(core.read_many(remote, &required(local, "local")?.0, &pieces, token)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_write_many(
    endpoint: Option<&Endpoint>,
    remote: Option<&Remote>,
    local: Option<&Window>,
    pieces: *const Piece,
    count: usize,
    token: u64,
) -> c_int {
    on_remote(endpoint, remote, |core, remote| {
        // SAFETY: they come with their count.
        let pieces = unsafe { translate(pieces, count) }?;
        Ok(core.write_many(remote, &required(local, "local")?.0, &pieces, token)?)
    })
}
