//! A received message.
//!
//! Invariant: a view holds a reference to the message, whose bytes neither move nor change.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_int;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use pyo3::{IntoPyObjectExt, ffi};
use sidelane::KeptMessage;
use sidelane::polling::fork::Origin;

use super::{Array, Held, check_origin, to_numpy};

/// A received message: a read-only, bytes-like object. A large one has not been copied.
///
/// It and its views stay valid for as long as they are kept, even after the connection has closed.
/// Keeping many holds the sender back.
#[pyclass(frozen, module = "sidelane")]
pub struct Message {
    kept: KeptMessage,
    /// Its number in its topic, or None if it was not published.
    #[pyo3(get)]
    sequence: Option<u64>,
    origin: Origin,
}

impl Message {
    pub fn new(kept: KeptMessage) -> Self {
        Self { kept, sequence: None, origin: Origin::here() }
    }

    pub fn published(kept: KeptMessage, sequence: u64) -> Self {
        Self { sequence: Some(sequence), ..Self::new(kept) }
    }
}

#[pymethods]
impl Message {
    /// The bytes that were sent before it.
    #[getter]
    fn header(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.kept.header())
    }

    /// The array that it carries, read-only and not copied. Raises ValueError if it has none.
    fn array(slf: &Bound<'_, Self>) -> PyResult<Array> {
        Array::within(slf, slf.get().origin)
    }

    fn __len__(&self) -> usize {
        self.kept.len()
    }

    fn __eq__(slf: &Bound<'_, Self>, other: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        have_equal_bytes(slf, other)
    }

    #[pyo3(signature = (dtype = None, **options))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_numpy(slf, dtype, options)
    }

    fn __repr__(&self) -> String {
        format!("<sidelane.Message of {} bytes>", self.kept.len())
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { kept, origin, .. } = slf.get();
        check_origin(*origin)?;
        let (start, len) = (kept.as_ptr().cast_mut().cast(), kept.len() as isize);
        // SAFETY: see the invariant. Python gave the view, and it is marked read-only.
        match unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len, 1, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

/// Those of `bytes` or of a message, which can be read with no view.
pub fn unchanging_bytes<'a>(object: &'a Bound<'_, PyAny>) -> Option<&'a [u8]> {
    if let Ok(bytes) = object.cast_exact::<PyBytes>() {
        return Some(bytes.as_bytes());
    }
    let message = object.cast_exact::<Message>().ok()?.get();
    (!message.origin.is_inherited()).then(|| &message.kept[..])
}

/// What `==` gives for a bytes-like object of ours.
pub(super) fn have_equal_bytes(
    ours: &Bound<'_, PyAny>,
    other: &Bound<'_, PyAny>,
) -> PyResult<Py<PyAny>> {
    let (py, ours) = (ours.py(), Held::bytes_of(ours)?);
    let Ok(other) = Held::bytes_of(other) else { return Ok(py.NotImplemented()) };
    (ours.get().bytes() == other.get().bytes()).into_py_any(py)
}
