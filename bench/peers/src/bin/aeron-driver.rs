//! Aeron's media driver. It takes its settings from the environment, and runs until it is killed.

use rusteron_media_driver::{AeronDriver, AeronDriverContext};

fn main() -> anyhow::Result<()> {
    let context = AeronDriverContext::new()?;
    let driver = AeronDriver::new(&context)?;
    driver.start(true)?;
    println!("started");
    loop {
        driver.main_idle_strategy(driver.main_do_work()?);
    }
}
