//! Memory that crosses between Python and the library.

mod array;
mod body;
mod buffer;
mod copying;
mod dlpack;
mod held;
mod layout;
mod message;

pub use array::Array;
pub use body::{Body, Staged};
pub use buffer::Buffer;
pub use copying::copier;
pub use held::{Adopted, Held, populate};
pub use layout::{Layout, dtype_names};
pub use message::{Message, unchanging_bytes};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};
use sidelane::polling::fork::Origin;

/// A forked child does not have its parent's pools.
fn check_origin(origin: Origin) -> PyResult<()> {
    match origin.is_inherited() {
        true => Err(crate::errors::exception(sidelane::Error::Inherited)),
        false => Ok(()),
    }
}

/// What `__array__` gives. NumPy tries the buffer protocol first, but hides its error, and with no
/// such method would make an array that holds the object itself.
fn to_numpy<'py>(
    object: &Bound<'py, PyAny>,
    dtype: Option<&Bound<'py, PyAny>>,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let view = PyMemoryView::from(object)?;
    object.py().import("numpy")?.call_method("asarray", (view, dtype), options)
}
