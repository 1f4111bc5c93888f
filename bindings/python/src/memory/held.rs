//! Another Python object's memory, through the buffer protocol.
//!
//! Invariant: the memory stays where it is until the `Held` drops. That is a Python object, so it
//! drops with the GIL held, whichever thread lets go of it last.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::slice;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::mm::{Advice, madvise};

/// The view is boxed because an exporter may point into it.
#[pyclass(frozen, module = "sidelane._native")]
pub struct Held {
    view: Box<ffi::Py_buffer>,
    is_packed: bool,
}

// SAFETY: the view never changes, and only the drop calls into Python.
unsafe impl Send for Held {}
// SAFETY: as above.
unsafe impl Sync for Held {}

impl Held {
    pub(super) fn request(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Py<Self>> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, the view is ours to fill, and the GIL is held.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, flags) } != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        // SAFETY: the view has been filled.
        let is_packed =
            unsafe { ffi::PyBuffer_IsContiguous(&raw const *view, b'C' as c_char) } != 0;
        Py::new(object.py(), Self { view, is_packed })
    }

    /// Holds plain bytes. Some exporters ignore the flags, and give what they have.
    fn request_packed(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Py<Self>> {
        let held = match Self::request(object, flags | ffi::PyBUF_FORMAT | ffi::PyBUF_ND) {
            Ok(held) => {
                let format = held.get().item().0;
                // A view of some of a structure's fields shows the others as padding.
                let has_objects =
                    names_objects(format) || format.starts_with(b"T{") && dtype_has_objects(object);
                (!has_objects).then_some(held)
            }
            Err(_) if dtype_has_objects(object) => None,
            // NumPy has no format for some types, such as dates.
            Err(_) => Some(Self::request(object, flags)?),
        };
        let Some(held) = held else {
            return Err(PyTypeError::new_err(
                "its items hold Python objects, whose addresses are not data; convert or serialise them",
            ));
        };
        if !held.get().is_packed {
            return Err(PyBufferError::new_err("the object is not contiguous in C order"));
        } else if flags & ffi::PyBUF_WRITABLE != 0 && held.get().is_readonly() {
            return Err(PyBufferError::new_err("the object is read-only"));
        }
        Ok(held)
    }

    pub(super) fn is_offered_by(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is alive, and the GIL is held.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    /// Holds a bytes-like object.
    pub fn bytes_of(object: &Bound<'_, PyAny>) -> PyResult<Py<Self>> {
        Self::request_packed(object, ffi::PyBUF_SIMPLE)
    }

    /// Copies a bytes-like object.
    pub fn copy_of(object: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        match object.cast::<PyBytes>() {
            Ok(bytes) => Ok(bytes.as_bytes().to_vec()),
            Err(_) => Ok(Self::bytes_of(object)?.get().bytes().to_vec()),
        }
    }

    /// # Panics
    ///
    /// If it has gaps, as only one that was requested with strides may.
    pub fn bytes(&self) -> &[u8] {
        assert!(self.is_packed);
        if self.view.len == 0 {
            return &[];
        }
        // SAFETY: see the invariant. As with a socket, a Python thread that writes to the object
        // meanwhile changes only what is copied from it.
        unsafe { slice::from_raw_parts(self.start(), self.view.len as usize) }
    }

    /// Where its bytes lie.
    pub fn addresses(&self) -> Range<usize> {
        self.start().addr()..self.start().addr() + self.view.len as usize
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.view.buf.cast()
    }

    /// Whether it is `len` bytes of items, with no pointers on the way to them.
    pub(super) fn is_plainly(&self, len: usize) -> bool {
        self.view.suboffsets.is_null() && self.view.len as usize == len
    }

    pub(super) fn is_readonly(&self) -> bool {
        self.view.readonly != 0
    }

    /// The type of its items as the module `struct` spells it, and their size.
    pub(super) fn item(&self) -> (&[u8], usize) {
        // SAFETY: a format that is given is a C string, which lasts as long as the view.
        let format =
            (!self.view.format.is_null()).then(|| unsafe { CStr::from_ptr(self.view.format) });
        (format.map_or(b"B", CStr::to_bytes), self.view.itemsize as usize)
    }

    /// Its shape, and its strides in bytes if it gives any.
    pub(super) fn dimensions(&self) -> (&[isize], Option<&[isize]>) {
        let list = |start: *mut isize| {
            // SAFETY: a list that is given has `ndim` entries, and lasts as long as the view.
            (!start.is_null())
                .then(|| unsafe { slice::from_raw_parts(start, self.view.ndim as usize) })
        };
        (list(self.view.shape).unwrap_or_default(), list(self.view.strides))
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the view was filled and is released once, with the GIL held by the invariant.
        unsafe { ffi::PyBuffer_Release(&raw mut *self.view) };
    }
}

/// Whether a format of the module `struct` has Python objects. Fields' names stand between colons.
fn names_objects(format: &[u8]) -> bool {
    format.split(|byte| *byte == b':').step_by(2).any(|letters| letters.contains(&b'O'))
}

fn dtype_has_objects(object: &Bound<'_, PyAny>) -> bool {
    let answer = || object.getattr("dtype")?.getattr("hasobject")?.is_truthy();
    answer().unwrap_or(false)
}

/// Has the kernel supply the pages of a writable object now, without the GIL, so that a thread that
/// fills it meanwhile does not stop for each. It changes no byte.
#[pyfunction]
pub fn populate(object: &Bound<'_, PyAny>) -> PyResult<()> {
    /// A multiple of any page's size. Other threads cannot map memory during a step.
    const STEP: usize = 2 << 20;
    let held = Held::request_packed(object, ffi::PyBUF_WRITABLE)?;
    let held = held.get();
    object.py().detach(|| {
        let (start, len) = (held.start(), held.view.len as usize);
        for offset in (start.align_offset(STEP)..len.saturating_sub(STEP)).step_by(STEP) {
            // SAFETY: the range is within what is held, and this advice leaves its contents alone.
            let _ = unsafe { madvise(start.add(offset).cast(), STEP, Advice::LinuxPopulateWrite) };
        }
    });
    Ok(())
}

/// A writable, contiguous object's memory, for a window.
pub struct Adopted(Py<Held>);

impl Adopted {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Held::request_packed(object, ffi::PyBUF_WRITABLE).map(Self)
    }

    pub fn addresses(&self) -> Range<usize> {
        self.0.get().addresses()
    }
}

impl AsMut<[u8]> for Adopted {
    fn as_mut(&mut self) -> &mut [u8] {
        let held = self.0.get();
        if held.view.len == 0 {
            return &mut [];
        }
        // SAFETY: it was requested as writable and contiguous. The window takes only its address and
        // length from this, and expects others to use the memory too.
        unsafe { slice::from_raw_parts_mut(held.start(), held.view.len as usize) }
    }
}
