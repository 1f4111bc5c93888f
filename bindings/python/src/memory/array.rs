//! Memory with a type and a shape, on its way in or out.
//!
//! Invariant: every item that `start`, the shape and the strides describe lies in memory that
//! `_owner` keeps in place. A view or a DLPack capsule holds a reference to the array.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::slice;

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyTuple};
use sidelane::polling::fork::Origin;

use super::copying::copy;
use super::layout::Dtype;
use super::{Held, Layout, check_origin, dlpack, to_numpy};

/// An array that travels with its type and shape.
///
/// Array(data) wraps anything that has the buffer protocol or DLPack, with no copy, so that it can be
/// sent. Message.array() gives it back, for numpy.asarray or any library's from_dlpack.
#[pyclass(frozen, module = "sidelane")]
pub struct Array {
    pub(super) layout: Layout,
    pub(super) start: *mut u8,
    /// In bytes.
    pub(super) strides: Vec<isize>,
    /// Whether its items cannot be changed.
    #[pyo3(get)]
    pub(super) readonly: bool,
    /// Set if it lies in a pool.
    origin: Option<Origin>,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: its fields never change, and its owner keeps the memory valid on any thread.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// The items are packed in C order if there are no `strides`.
    ///
    /// # Safety
    ///
    /// The arguments must keep the module's invariant.
    pub(super) unsafe fn over(
        owner: impl Send + Sync + 'static,
        start: *mut u8,
        layout: Layout,
        strides: Option<Vec<isize>>,
        readonly: bool,
    ) -> Self {
        let strides = strides.unwrap_or_else(|| layout.packed_strides());
        Self { layout, start, strides, readonly, origin: None, _owner: Box::new(owner) }
    }

    /// The one that a message or a buffer carries.
    pub(super) fn within(carrier: &Bound<'_, PyAny>, origin: Origin) -> PyResult<Self> {
        let held = Held::bytes_of(carrier)?;
        let (layout, readonly) = (Layout::read(held.get().bytes())?, held.get().is_readonly());
        let start = held.get().start().wrapping_add(layout.preamble_len());
        // SAFETY: `Layout::read` has checked that the items fill the rest of what is held.
        Ok(Self {
            origin: Some(origin),
            ..unsafe { Self::over(held, start, layout, None, readonly) }
        })
    }

    fn of_buffer(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let owner = Held::request(data, ffi::PyBUF_RECORDS_RO)?;
        let held = owner.get();
        let ((format, size), (shape, strides)) = (held.item(), held.dimensions());
        let dtype = Dtype::of_format(format, size)
            .ok_or_else(|| Dtype::unsupported(format_args!("'{}'", format.escape_ascii())))?;
        let (layout, strides) = (Layout::new(dtype, shape.to_vec())?, strides.map(<[_]>::to_vec));
        if !held.is_plainly(layout.items_len()) {
            return Err(PyBufferError::new_err("the object's shape does not describe its memory"));
        }
        let (start, readonly) = (held.start(), held.is_readonly());
        // SAFETY: this is how the exporter describes the memory that is held.
        Ok(unsafe { Self::over(owner, start, layout, strides, readonly) })
    }

    pub(super) fn check_origin(&self) -> PyResult<()> {
        self.origin.map_or(Ok(()), check_origin)
    }

    /// How many of the first axes do not belong to one packed run of items.
    fn scattered_axes(&self) -> usize {
        let (shape, packed) = (self.layout.shape(), self.layout.packed_strides());
        let is_scattered = |axis: &usize| shape[*axis] > 1 && self.strides[*axis] != packed[*axis];
        (0..shape.len()).rfind(is_scattered).map_or(0, |axis| axis + 1)
    }

    /// Copies the items, in C order.
    ///
    /// # Panics
    ///
    /// If `into` is not exactly as long as they are.
    pub(super) fn gather(&self, into: &mut [u8]) {
        assert_eq!(into.len(), self.layout.items_len());
        if !into.is_empty() {
            self.gather_axes(0..self.scattered_axes(), self.start, into);
        }
    }

    fn gather_axes(&self, mut axes: std::ops::Range<usize>, from: *const u8, into: &mut [u8]) {
        let Some(axis) = axes.next() else {
            // SAFETY: past the scattered axes, `from` is at a packed run that is as long as `into`.
            return copy(into, unsafe { slice::from_raw_parts(from, into.len()) });
        };
        let parts = into.chunks_exact_mut(into.len() / self.layout.shape()[axis] as usize);
        for (index, part) in (0..).zip(parts) {
            self.gather_axes(axes.clone(), from.wrapping_offset(index * self.strides[axis]), part);
        }
    }

    /// Refuses a consumer that would misread the items.
    fn check_request(&self, flags: c_int) -> PyResult<()> {
        let asks = |flag| flags & flag == flag;
        let needs_packing = !asks(ffi::PyBUF_STRIDES)
            || asks(ffi::PyBUF_C_CONTIGUOUS)
            || asks(ffi::PyBUF_F_CONTIGUOUS)
            || asks(ffi::PyBUF_ANY_CONTIGUOUS);
        let obstacle = if asks(ffi::PyBUF_WRITABLE) && self.readonly {
            "the array is read-only; use its copy()"
        } else if needs_packing && self.scattered_axes() > 0 {
            "the array is not contiguous; use its copy()"
        } else if asks(ffi::PyBUF_F_CONTIGUOUS) && self.layout.shape().len() > 1 {
            "the array is not in Fortran's order"
        } else if asks(ffi::PyBUF_FORMAT) && self.layout.dtype.format.is_none() {
            "the buffer protocol has no name for this array's type; use DLPack"
        } else {
            return self.check_origin();
        };
        Err(PyBufferError::new_err(obstacle))
    }
}

#[pymethods]
impl Array {
    #[new]
    fn new(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        // DLPack has names for more types, and the buffer protocol holds its memory more firmly.
        match Self::of_buffer(data) {
            Err(error) if data.hasattr("__dlpack__")? => dlpack::import(data)
                .map_err(|own| if Held::is_offered_by(data) { error } else { own }),
            Err(_) if !Held::is_offered_by(data) => Err(PyTypeError::new_err(format!(
                "'{}' has neither the buffer protocol nor DLPack",
                data.get_type().name()?
            ))),
            outcome => outcome,
        }
    }

    /// Its length along each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    /// The type of its items, by NumPy's or PyTorch's name, such as "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.layout.dtype.name
    }

    /// A writable copy in this process's own memory.
    pub(super) fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        self.check_origin()?;
        let items = PyByteArray::new_with(py, self.layout.items_len(), |into| {
            py.detach(|| self.gather(into));
            Ok(())
        })?;
        let held = Held::bytes_of(&items)?;
        let start = held.get().start();
        // SAFETY: the items fill what is held, which is a writable `bytearray`.
        Ok(unsafe { Self::over(held, start, self.layout.clone(), None, false) })
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        slf: &Bound<'py, Self>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some() || dl_device.is_some_and(|device| device != dlpack::CPU) {
            return Err(PyBufferError::new_err("the array is in the CPU's memory"));
        }
        dlpack::export(slf, max_version.is_some_and(|(major, _)| major >= 1), copy)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::CPU
    }

    #[pyo3(signature = (dtype = None, **options))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        to_numpy(slf, dtype, options)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("<sidelane.Array of {} with shape {}>", self.dtype(), self.shape(py)?))
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let array = slf.get();
        array.check_request(flags)?;
        let (dtype, shape, asks) = (array.layout.dtype, array.layout.shape(), |f| flags & f == f);
        let mut filled = ffi::Py_buffer::new();
        filled.buf = array.start.cast();
        filled.len = array.layout.items_len() as isize;
        filled.itemsize = dtype.size() as isize;
        filled.readonly = array.readonly.into();
        filled.ndim = if asks(ffi::PyBUF_ND) { shape.len() as c_int } else { 1 };
        if let Some(format) = dtype.format.filter(|_| asks(ffi::PyBUF_FORMAT)) {
            filled.format = format.as_ptr().cast_mut();
        }
        if asks(ffi::PyBUF_ND) && !shape.is_empty() {
            filled.shape = shape.as_ptr().cast_mut();
        }
        if asks(ffi::PyBUF_STRIDES) && !shape.is_empty() {
            filled.strides = array.strides.as_ptr().cast_mut();
        }
        filled.obj = slf.into_ptr();
        // SAFETY: Python gave the view to be filled, and its reference keeps all that it points to.
        unsafe { view.write(filled) };
        Ok(())
    }
}
