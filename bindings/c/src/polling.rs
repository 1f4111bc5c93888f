//! Endpoints that the caller makes, polls and sleeps on.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use crate::arguments::{Out, duration, required};
use crate::config::Config;
use crate::delivery::{EventFn, Recipient};
use crate::endpoint::{Core, Endpoint, on_endpoint};
use crate::failure::{guard, guard_number};

#[unsafe(no_mangle)]
extern "C" fn sidelane_endpoint_new(
    config: Option<&Config>,
    endpoint: Out<Box<Endpoint>>,
) -> c_int {
    let make = || Ok(Box::new(Endpoint::owning(Core::new(&Config::build(config)?)?)));
    guard(|| endpoint.fill("endpoint", make))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_endpoint_free(endpoint: *mut Endpoint) -> c_int {
    guard(|| {
        // SAFETY: it is null or valid.
        let Some(found) = (unsafe { endpoint.as_ref() }) else { return Ok(()) };
        found.check_between_polls()?;
        // SAFETY: so it is from `sidelane_endpoint_new`, and nothing is using it.
        drop(unsafe { Box::from_raw(endpoint) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_poll(
    endpoint: Option<&Endpoint>,
    on_event: Option<EventFn>,
    user: *mut c_void,
) -> c_int {
    guard_number(|| {
        let endpoint = required(endpoint, "endpoint")?;
        let recipient = Recipient { endpoint, on_event: required(on_event, "on_event")?, user };
        endpoint.polling(
            #[inline(always)]
            |core| {
                let work = core.poll(
                    #[inline(always)]
                    |core, event| recipient.deliver(core, event),
                );
                Ok(work.try_into().unwrap_or(c_int::MAX))
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_wait(endpoint: Option<&Endpoint>, timeout_ns: i64) -> c_int {
    on_endpoint(endpoint, |endpoint, core| {
        endpoint.check_between_polls()?;
        core.wait(Some(duration(timeout_ns, "timeout_ns")?).filter(|time| *time != Duration::MAX));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_wake(endpoint: Option<&Endpoint>) -> c_int {
    guard(|| required(endpoint, "endpoint").map(|endpoint| endpoint.waker.wake_by_ref()))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_prepare_sleep(endpoint: Option<&Endpoint>) -> c_int {
    guard_number(|| {
        let endpoint = required(endpoint, "endpoint")?;
        endpoint.check_between_polls()?;
        endpoint.with_core(|core| Ok(core.prepare_sleep().into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_fd(endpoint: Option<&Endpoint>) -> c_int {
    guard_number(|| required(endpoint, "endpoint")?.with_core(|core| Ok(core.as_fd().as_raw_fd())))
}
