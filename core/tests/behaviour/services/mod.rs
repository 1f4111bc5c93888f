//! The example services, each role in a process of its own, with servers killed and upgraded.

#[allow(dead_code)]
mod role;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    let services: [Vec<Test>; _] = [];
    services.concat()
}
