//! What the contestants that we drive have in common: the traffic, its payloads and its timing.
//! Each supplies only a [`link`], in a program of its own that `compare` starts twice.

#[allow(dead_code)]
#[path = "../../src/clock.rs"]
pub mod clock;
pub mod exchange;
pub mod fanout;
pub mod floor;
pub mod link;
pub mod peer;
pub mod socket;
pub mod tasks;

/// The payloads of `sidelane bench`.
pub mod payload {
    include!(concat!(env!("OUT_DIR"), "/payload.rs"));
}
