//! The typed service.

use super::role::Role;
use crate::harness::*;

tests! {
    ALL: a_buyer_outlives_a_kill_and_notices_no_upgrade;
    SHM: it_is_at_most_60_lines;
}

const BOUGHT: &str = "Ok(325)";

fn a_buyer_outlives_a_kill_and_notices_no_upgrade(net: &Net) {
    let address = net.vacant_address();
    let mut buyer = Role::start("shop", &["buy", &address]);
    let mut shop = Role::serve("shop", &["serve", &address]);
    assert_eq!(buyer.line().unwrap(), BOUGHT);

    shop.upgrade();
    let lines = buyer.fresh_lines(5, |_| true);
    assert!(lines.iter().all(|line| line == BOUGHT), "{lines:?}");

    shop.kill();
    shop.restart();
    let mut lines = buyer.fresh_lines(5, |line| line == BOUGHT);
    lines.retain(|line| line != BOUGHT);
    assert!(lines.len() <= 1 && lines.iter().all(|line| line.contains("Closed")), "{lines:?}");
    shop.terminate();
}

fn it_is_at_most_60_lines(_: &Net) {
    assert!(include_str!("../../../examples/shop.rs").lines().count() <= 60);
}
