//! History, `Lag::Latest`, waiting, renewal and a runtime's topics, on real connections.
//! `tests/simulation` has the finer points.

mod across_workers;
mod starting;

use crate::harness::*;

pub fn tests() -> Vec<Test> {
    [across_workers::tests(), starting::tests()].concat()
}

fn body(sequence: u64) -> Vec<u8> {
    payload([40, 3 * KIB, 0, 20 * KIB][sequence as usize % 4], sequence as usize)
}
