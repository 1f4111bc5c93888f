//! Answering clients.

use std::collections::BTreeMap;
use std::ffi::c_int;

use sidelane::Request;

use crate::arguments::{Data, Growable, Out, Text};
use crate::connecting::hello;
use crate::endpoint::{Endpoint, on_endpoint};
use crate::failure::{Failed, Result};
use crate::ids::next_serial;
use crate::windows::Window;

/// Those that an endpoint has yet to answer, by id. `limits.pending_requests` bounds them.
#[derive(Default)]
pub struct Requests(BTreeMap<u64, Unanswered>);

struct Unanswered {
    request: Request,
    is_deferred: bool,
}

impl Requests {
    pub fn add(&mut self, request: Request) -> u64 {
        let id = next_serial();
        self.0.insert(id, Unanswered { request, is_deferred: false });
        id
    }

    pub fn drop_unless_deferred(&mut self, id: u64) {
        if self.0.get(&id).is_some_and(|found| !found.is_deferred) {
            self.0.remove(&id);
        }
    }
}

impl Endpoint {
    pub fn take_request(&self, id: u64) -> Result<Request> {
        let found = self.records.borrow_mut().requests.0.remove(&id);
        found.map(|found| found.request).ok_or_else(|| Failed::stale("request"))
    }
}

#[repr(C)]
pub struct AcceptOptions<'a> {
    hello: Data,
    hello_size: usize,
    window: Option<&'a Window>,
}

// SAFETY: each field is eight bytes, and may be zero.
unsafe impl Growable for AcceptOptions<'_> {
    const FIRST_SIZE: usize = 24;
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_accept(endpoint: Option<&Endpoint>, request: u64, conn: Out<u64>) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        conn.offer(endpoint.add_conn(core.accept(endpoint.take_request(request)?)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_accept_with(
    endpoint: Option<&Endpoint>,
    request: u64,
    options: *const AcceptOptions,
    options_size: usize,
    conn: Out<u64>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        // SAFETY: each comes with its size.
        let hello = unsafe {
            let options = Growable::read(options, options_size, "options")?;
            hello(options.hello.get(options.hello_size, "hello")?, options.window)
        };
        conn.offer(endpoint.add_conn(core.accept_with(endpoint.take_request(request)?, &hello)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_reject(
    endpoint: Option<&Endpoint>,
    request: u64,
    code: u32,
    data: Data,
    size: usize,
) -> c_int {
    on_endpoint(endpoint, |endpoint, _| {
        // SAFETY: it comes with its size.
        let data = unsafe { data.get(size, "data") }?;
        Ok(endpoint.take_request(request)?.reject(code, data)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_redirect(endpoint: Option<&Endpoint>, request: u64, address: Text) -> c_int {
    on_endpoint(endpoint, |endpoint, _| {
        let address = address.get("address")?;
        Ok(endpoint.take_request(request)?.redirect(address)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_defer(endpoint: Option<&Endpoint>, request: u64) -> c_int {
    on_endpoint(endpoint, |endpoint, _| {
        let Requests(requests) = &mut endpoint.records.borrow_mut().requests;
        requests.get_mut(&request).ok_or_else(|| Failed::stale("request"))?.is_deferred = true;
        Ok(())
    })
}
