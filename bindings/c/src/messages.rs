//! Sending messages.

use std::ffi::c_int;

use crate::arguments::Data;
use crate::buffer::{Offered, hand_over};
use crate::endpoint::{Core, Endpoint, on_endpoint};
use crate::ids::conn_id;

const MAX_HEADER: usize = 64;
const _: () = assert!(MAX_HEADER == Core::MAX_HEADER);

/// An encoder that copies `data`. C's sizes are never constants here, so each copy would otherwise
/// be a call to `memcpy`, which shows in the round trip of a short message.
#[inline(always)]
pub fn copier(data: &[u8]) -> impl FnOnce(&mut [u8]) -> usize {
    #[inline(always)]
    |space| {
        match data.len() {
            16..=32 => copy_ends::<16>(space, data),
            33..=64 => copy_ends::<32>(space, data),
            8..=15 => copy_ends::<8>(space, data),
            _ => space.copy_from_slice(data),
        }
        data.len()
    }
}

/// Copies all of `data`, if it has from `N` to twice that many bytes.
#[inline(always)]
fn copy_ends<const N: usize>(space: &mut [u8], data: &[u8]) {
    let (space, last) = (&mut space[..data.len()], data.len() - N);
    space[..N].copy_from_slice(&data[..N]);
    space[last..].copy_from_slice(&data[last..]);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_send(
    endpoint: Option<&Endpoint>,
    conn: u64,
    data: Data,
    size: usize,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let body = unsafe { data.get(size, "data") }?;
        Ok(core.send_with(conn_id(conn)?, body.len(), copier(body))?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_send_with_header(
    endpoint: Option<&Endpoint>,
    conn: u64,
    header: Data,
    header_size: usize,
    data: Data,
    size: usize,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: each comes with its size.
        let (header, body) =
            unsafe { (header.get(header_size, "header")?, data.get(size, "data")?) };
        Ok(core.send_with_header(conn_id(conn)?, header, body)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_send_buffer(
    endpoint: Option<&Endpoint>,
    conn: u64,
    buffer: Offered,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        let conn = conn_id(conn)?;
        hand_over!(buffer, |body| core.send_buf(conn, body))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_send_buffer_with_header(
    endpoint: Option<&Endpoint>,
    conn: u64,
    header: Data,
    header_size: usize,
    buffer: Offered,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let (conn, header) = (conn_id(conn)?, unsafe { header.get(header_size, "header") }?);
        // It may lie in the buffer, which the send frees. One that is too long is refused unread.
        let mut copy = [0; MAX_HEADER];
        let header = copy.get_mut(..header.len()).map_or(header, |copy| {
            copy.copy_from_slice(header);
            copy
        });
        hand_over!(buffer, |body| core.send_buf_with_header(conn, header, body))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_flush(endpoint: Option<&Endpoint>) -> c_int {
    on_endpoint(endpoint, |_, core| {
        core.flush();
        Ok(())
    })
}
