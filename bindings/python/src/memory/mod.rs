//! Memory that crosses between Python and the library.

mod array;
mod body;
mod buffer;
mod dlpack;
mod held;
mod layout;
mod message;

pub use array::Array;
pub use body::{Body, Staged};
pub use buffer::Buffer;
pub use held::{Adopted, Held, populate};
pub use layout::Layout;
pub use message::{Message, unchanging_bytes};

use pyo3::PyResult;
use sidelane::polling::fork::Origin;

/// A forked child does not have its parent's pools.
fn check_origin(origin: Origin) -> PyResult<()> {
    match origin.is_inherited() {
        true => Err(crate::errors::exception(sidelane::Error::Inherited)),
        false => Ok(()),
    }
}
