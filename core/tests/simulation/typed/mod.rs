//! Typed methods, where the order of events matters.

mod handlers;
mod server;

use std::time::Duration;

use sidelane::CallError;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

fn code_of<T>(outcome: &Result<T, CallError>) -> Option<u32> {
    match outcome {
        Err(CallError::Failed { code, .. }) => Some(*code),
        _ => None,
    }
}
