//! Making and answering calls.

use std::ffi::c_int;

use sidelane::{CallId, Responder};

use crate::arguments::{Data, Out, Text, duration, required};
use crate::buffer::{Offered, hand_over};
use crate::endpoint::{Endpoint, on_endpoint};
use crate::failure::Failed;
use crate::ids::{Id, conn_id};
use crate::messages::copier;

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_call(
    endpoint: Option<&Endpoint>,
    conn: u64,
    method: u32,
    data: Data,
    size: usize,
    timeout_ns: i64,
    token: u64,
    call: Out<Id<CallId>>,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let (body, timeout) =
            (unsafe { data.get(size, "data") }?, duration(timeout_ns, "timeout_ns")?);
        call.offer(core.call_with(
            conn_id(conn)?,
            method,
            body.len(),
            copier(body),
            timeout,
            token,
        )?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_call_buffer(
    endpoint: Option<&Endpoint>,
    conn: u64,
    method: u32,
    buffer: Offered,
    timeout_ns: i64,
    token: u64,
    call: Out<Id<CallId>>,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        let (conn, timeout) = (conn_id(conn)?, duration(timeout_ns, "timeout_ns")?);
        call.offer(hand_over!(buffer, |body| core.call_buf(conn, method, body, timeout, token))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_cancel(endpoint: Option<&Endpoint>, call: Id<CallId>) -> c_int {
    on_endpoint(endpoint, |_, core| {
        core.cancel(call.get()?).then_some(()).ok_or_else(|| Failed::stale("call"))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_respond(
    endpoint: Option<&Endpoint>,
    responder: Id<Responder>,
    data: Data,
    size: usize,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // SAFETY: it comes with its size.
        let body = unsafe { data.get(size, "data") }?;
        Ok(core.respond_with(responder.get()?, body.len(), copier(body))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_respond_buffer(
    endpoint: Option<&Endpoint>,
    responder: Id<Responder>,
    buffer: Offered,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        let responder = responder.get()?;
        hand_over!(buffer, |body| core.respond_buf(responder, body))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_fail(
    endpoint: Option<&Endpoint>,
    responder: Id<Responder>,
    code: u32,
    text: Text,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        // The caller must hear of the failure, whatever the text's encoding.
        let text = required(text.optional(), "text")?.to_string_lossy();
        Ok(core.fail(responder.get()?, code, &text)?)
    })
}
