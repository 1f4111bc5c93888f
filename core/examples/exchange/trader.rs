//! Places one order after another, and follows everybody's fills.

use std::thread;
use std::time::Duration;

use sidelane::handle::{Blocking, Handle, Subscription, Update};
use sidelane::{CallError, Config, ConnectOptions, Error, Lag};

const NEW_ORDER: u32 = 1;

fn follow(fills: &Subscription) -> sidelane::Result<()> {
    while let Some(update) = fills.recv().wait(Duration::MAX)? {
        match update {
            Update::Message { message, .. } => println!("fill: {}", message.escape_ascii()),
            other => println!("fills: {other:?}"),
        }
    }
    Ok(())
}

pub fn trade(address: &str, timeout: Duration) -> sidelane::Result<()> {
    let handle = Handle::spawn(&Config::from_env()?)?;
    let gateway = handle.connect_with(address, &ConnectOptions::new().reconnect()).wait(timeout)?;
    let fills = gateway.subscribe("fills", Lag::Skip).wait(timeout)?;
    thread::spawn(move || follow(&fills));
    for number in 1_u64.. {
        let order = format!("order {number}");
        let outcome = match gateway.call(NEW_ORDER, order.as_bytes(), timeout).wait(Duration::MAX) {
            Ok(_) => "filled",
            Err(Error::Call(error)) => match *error {
                CallError::NeverSent(_)
                | CallError::Failed { code: CallError::NOT_RELAYED, .. } => "not placed",
                _ => "in doubt",
            },
            Err(error) => return Err(error),
        };
        println!("{order}: {outcome}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
