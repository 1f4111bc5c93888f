//! Listening, connecting and closing.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null;

use sidelane::{ConnId, Error, Hello};

use crate::arguments::{Data, Growable, Out, Text, array, c_string, duration, flags};
use crate::endpoint::{Core, Endpoint, on_endpoint};
use crate::failure::{Result, free};
use crate::ids::conn_id;
use crate::windows::Window;

const CONNECT_RECONNECT: u64 = 1;
const CONNECT_REFUSE_REDIRECTS: u64 = 2;
const MAX_HELLO: usize = 24;
const _: () = assert!(MAX_HELLO == Hello::MAX_DATA);

pub struct Listener {
    listener: sidelane::Listener,
    address: CString,
}

impl Listener {
    /// With no handle, it lasts as long as its endpoints.
    pub fn offer(listener: sidelane::Listener, out: Out<Box<Self>>) -> Result {
        match out.is_wanted() {
            true => out.offer(Self { address: c_string(listener.address()), listener }),
            false => Ok(()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.listener.close();
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_listen(
    endpoint: Option<&Endpoint>,
    address: Text,
    listener: Out<Box<Listener>>,
) -> c_int {
    on_endpoint(endpoint, |_, core| {
        Listener::offer(core.listen(address.get("address")?)?, listener)
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_listener_address(listener: Option<&Listener>) -> *const c_char {
    listener.map_or(null(), |listener| listener.address.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_listener_free(listener: Option<Box<Listener>>) {
    free(listener);
}

#[repr(C)]
pub struct ConnectOptions<'a> {
    flags: u64,
    hello: Data,
    hello_size: usize,
    window: Option<&'a Window>,
    wait_for_listener_ns: i64,
    fallbacks: *const Text,
    fallback_count: usize,
}

// SAFETY: each field is eight bytes, and may be zero.
unsafe impl Growable for ConnectOptions<'_> {
    const FIRST_SIZE: usize = 56;
}

pub fn hello(data: &[u8], window: Option<&Window>) -> Hello {
    window.iter().fold(Hello::new().data(data), |hello, window| hello.window(&window.0))
}

impl ConnectOptions<'_> {
    fn translate(&self) -> Result<sidelane::ConnectOptions> {
        let [reconnects, refuses_redirects] =
            flags(self.flags, [CONNECT_RECONNECT, CONNECT_REFUSE_REDIRECTS], "flags")?;
        // SAFETY: each comes with its size.
        let (data, fallbacks) = unsafe {
            let fallbacks = array(self.fallbacks, self.fallback_count, "fallbacks")?;
            (self.hello.get(self.hello_size, "hello")?, fallbacks)
        };
        let mut options = sidelane::ConnectOptions::new()
            .hello(hello(data, self.window))
            .wait_for_listener(duration(self.wait_for_listener_ns, "wait_for_listener_ns")?);
        for address in fallbacks {
            options = options.fallback(address.get("fallbacks[i]")?);
        }
        if reconnects {
            options = options.reconnect();
        }
        Ok(if refuses_redirects { options.refuse_redirects() } else { options })
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_connect(
    endpoint: Option<&Endpoint>,
    address: Text,
    conn: Out<u64>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        conn.offer(endpoint.add_conn(core.connect(address.get("address")?)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_connect_with(
    endpoint: Option<&Endpoint>,
    address: Text,
    options: *const ConnectOptions,
    options_size: usize,
    conn: Out<u64>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        // SAFETY: it comes with its size.
        let options = unsafe { Growable::read(options, options_size, "options") }?.translate()?;
        conn.offer(endpoint.add_conn(core.connect_with(address.get("address")?, &options)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_conn_set_user(
    endpoint: Option<&Endpoint>,
    conn: u64,
    user: *mut c_void,
) -> c_int {
    on_endpoint(endpoint, |endpoint, _| {
        let connections = &mut endpoint.records.borrow_mut().connections;
        *connections.get_mut(conn_id(conn)?).ok_or(Error::Closed)? = user;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_conn_get_user(
    endpoint: Option<&Endpoint>,
    conn: u64,
    user: Out<*mut c_void>,
) -> c_int {
    on_endpoint(endpoint, |endpoint, _| {
        let connections = &endpoint.records.borrow().connections;
        user.fill("user", || Ok(*connections.get(conn_id(conn)?).ok_or(Error::Closed)?))
    })
}

fn on_conn(endpoint: Option<&Endpoint>, conn: u64, action: fn(&mut Core, ConnId)) -> c_int {
    on_endpoint(endpoint, |endpoint, core| endpoint.open_conn(conn).map(|conn| action(core, conn)))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_pause(endpoint: Option<&Endpoint>, conn: u64) -> c_int {
    on_conn(endpoint, conn, Core::pause)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_resume(endpoint: Option<&Endpoint>, conn: u64) -> c_int {
    on_conn(endpoint, conn, Core::resume)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_close(endpoint: Option<&Endpoint>, conn: u64) -> c_int {
    on_conn(endpoint, conn, Core::close)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_abort(endpoint: Option<&Endpoint>, conn: u64) -> c_int {
    on_conn(endpoint, conn, Core::abort)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_drain(endpoint: Option<&Endpoint>, within_ns: i64) -> c_int {
    on_endpoint(endpoint, |_, core| duration(within_ns, "within_ns").map(|time| core.drain(time)))
}
