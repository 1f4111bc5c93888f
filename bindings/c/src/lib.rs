//! The library behind `include/sidelane.h`, which documents every exported item.
//!
//! Invariant: the caller keeps the header's rules, so each pointer that it passes is null or valid.
//! An exported function's parameter types say what the pointer is, and its body runs in
//! [`failure::guard`]. `tests/agree.py` checks these signatures, structures and constants against
//! the header.
#![allow(unsafe_code)]

mod arguments;
mod buffer;
mod calls;
mod config;
mod connecting;
mod delivery;
mod endpoint;
mod event;
mod failure;
mod ids;
mod messages;
mod one_sided;
mod polling;
mod requests;
mod runtime;
mod stats;
mod status;
mod topics;
mod windows;
mod worker;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn sidelane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
