//! Byte streams, which are plain TCP: no hello and no records, so the peer can be any program.

mod bytes;
mod host_watch;
mod meeting;

pub(crate) use bytes::ByteSocket;
pub(crate) use meeting::{StreamAcceptor, dial};
