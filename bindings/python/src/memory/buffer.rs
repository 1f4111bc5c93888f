//! A writable buffer of the pool.
//!
//! Invariant: while `views` is above 0 the buffer stays in `State::Writable`, and Rust does not
//! touch its bytes. So nothing that Python has a view of is ever sent or freed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use sidelane::handle::Handle;
use sidelane::polling::fork::{Origin, ProcessBound};
use sidelane::{Buf, SharedBuf};

use super::message::have_equal_bytes;
use super::{Array, check_origin, to_numpy};
use crate::lock;

/// Writable memory in the pool: a bytes-like object that is sent with no copy.
///
/// It starts with stale contents. Sending gives it up, and raises BufferError while it has views.
/// After a send that failed, it can only be sent again.
#[pyclass(frozen, module = "sidelane")]
pub struct Buffer {
    state: Mutex<State>,
    views: AtomicUsize,
    origin: Origin,
    /// Keeps the pool mapped. `numpy.ndarray(buffer=...)` and `torch.frombuffer` let their views go,
    /// and go on using the address for as long as they hold this object.
    _pool: ProcessBound<Handle>,
}

enum State {
    /// The address is taken once, since a new `&mut` would outdate the views' pointers.
    Writable {
        buf: Buf,
        address: usize,
    },
    /// A send has begun, which a peer may be reading. It can be tried again.
    Frozen(SharedBuf),
    Sent,
}

impl Buffer {
    pub fn new(mut buf: Buf, pool: Handle) -> Self {
        let address = buf.as_mut_ptr().expose_provenance();
        let state = Mutex::new(State::Writable { buf, address });
        Self { state, views: 0.into(), origin: Origin::here(), _pool: ProcessBound::new(pool) }
    }

    fn state(&self) -> PyResult<MutexGuard<'_, State>> {
        check_origin(self.origin).map(|()| lock(&self.state))
    }

    fn state_without_views(&self) -> PyResult<MutexGuard<'_, State>> {
        let state = self.state()?;
        match self.views.load(Ordering::Acquire) {
            0 => Ok(state),
            _ => Err(PyBufferError::new_err(
                "the buffer still has views, such as a memoryview or an array; delete them first",
            )),
        }
    }

    pub(super) fn freeze(&self) -> PyResult<SharedBuf> {
        let mut state = self.state_without_views()?;
        let frozen = match std::mem::replace(&mut *state, State::Sent) {
            State::Writable { buf, .. } => buf.freeze(),
            State::Frozen(frozen) => frozen,
            State::Sent => return Err(given_up()),
        };
        *state = State::Frozen(frozen.clone());
        Ok(frozen)
    }

    /// Lets go of the memory, unless it has not been frozen.
    pub(super) fn note_sent(&self) {
        let mut state = lock(&self.state);
        if matches!(*state, State::Frozen(_)) {
            *state = State::Sent;
        }
    }
}

fn given_up() -> PyErr {
    PyValueError::new_err("the buffer was given up when it was sent; allocate another")
}

#[pymethods]
impl Buffer {
    /// The array in a buffer from alloc_array, as a writable view of it.
    fn array(slf: &Bound<'_, Self>) -> PyResult<Array> {
        Array::within(slf, slf.get().origin)
    }

    /// Shorten it to at most `size` bytes.
    fn truncate(&self, size: usize) -> PyResult<()> {
        let State::Writable { buf, .. } = &mut *self.state_without_views()? else {
            return Err(given_up());
        };
        buf.truncate(size);
        Ok(())
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(match &*self.state()? {
            State::Writable { buf, .. } => buf.len(),
            State::Frozen(frozen) => frozen.len(),
            State::Sent => 0,
        })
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
        format!("<sidelane.Buffer of {} bytes>", self.__len__().unwrap_or(0))
    }

    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let state = slf.get().state()?;
        let State::Writable { buf, address } = &*state else { return Err(given_up()) };
        let (start, len) = (std::ptr::with_exposed_provenance_mut(*address), buf.len() as isize);
        // SAFETY: Python gave the view, which is counted below and keeps this object alive.
        if unsafe { ffi::PyBuffer_FillInfo(view, slf.as_ptr(), start, len, 0, flags) } != 0 {
            return Err(PyErr::fetch(slf.py()));
        }
        slf.get().views.fetch_add(1, Ordering::AcqRel);
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {
        self.views.fetch_sub(1, Ordering::AcqRel);
    }
}
