//! The example services, each role in a process of its own, with servers killed and upgraded.

#[cfg(feature = "tokio")]
mod camera;
mod exchange;
mod role;
#[cfg(all(feature = "tokio", feature = "typed"))]
mod shop;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [
        exchange::tests(),
        #[cfg(feature = "tokio")]
        camera::tests(),
        #[cfg(all(feature = "tokio", feature = "typed"))]
        shop::tests(),
    ]
    .concat()
}
