//! TCP, on any network. The worker makes its own socket calls, through the C library.
//!
//! A connection is one stream of [records](record). Credit bounds all that may come, so a side can
//! always read its socket, and nothing is ever stuck behind what the application has yet to take.
//!
//! | Carries | Sender | Receiver |
//! | --- | --- | --- |
//! | Frames | `outbox` | `inbox` |
//! | The bodies of large messages | `lending` | `fetching` |
//! | One-sided work | `asking` | `serving` |
//! | All of those, as bytes | `output` | `input` |
//!
//! `exchange` joins them, and knows no socket. It meets one in `link`, which for `tls://` puts a
//! cipher between them.

mod acceptor;
mod asking;
mod buffer;
mod caller;
mod channel;
mod exchange;
mod fetching;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod greeting;
mod inbox;
mod input;
mod lending;
mod link;
mod liveness;
mod outbox;
mod output;
mod poller;
mod record;
mod serving;
mod setup;
mod socket;
pub(crate) mod stream;
mod sys;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
pub(crate) mod tls;

pub(crate) use acceptor::BACKLOG;
pub(crate) use link::Link;
pub(crate) use poller::Poller;
pub(crate) use setup::{Setup, try_a_socket};
