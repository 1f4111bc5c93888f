//! The exchange.

use super::role::Role;
use crate::harness::*;

tests! {
    ALL: an_upgrade_loses_no_order_and_a_kill_at_most_one;
}

/// The orders that were not filled, up to a few fills that are published from now on.
fn unfilled(trader: &mut Role) -> Vec<String> {
    let mut lines = trader.fresh_lines(5, |line| line.starts_with("fill: order"));
    lines.retain(|line| line.starts_with("order") && !line.ends_with("filled"));
    lines
}

fn an_upgrade_loses_no_order_and_a_kill_at_most_one(net: &Net) {
    let venue_address = net.vacant_address();
    let venue = Role::serve("exchange", &["venue", &venue_address]);
    let address = net.vacant_address();
    let gateway = Role::serve("exchange", &["gateway", &address, &venue_address]);
    let mut trader = Role::start("exchange", &["trader", &address]);
    assert_eq!(trader.expect("order 1:"), "order 1: filled");

    let mut servers = [venue, gateway];
    for server in &mut servers {
        server.upgrade();
        assert_eq!(unfilled(&mut trader), [""; 0], "{server}");

        server.kill();
        server.restart();
        let lost = unfilled(&mut trader);
        assert!(lost.len() <= 1 && lost.iter().all(|line| line.ends_with("in doubt")), "{lost:?}");
    }
    // The gateway first, since an order would wait there for the venue.
    servers.into_iter().rev().for_each(Role::terminate);
}
