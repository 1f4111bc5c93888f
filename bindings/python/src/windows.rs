//! Windows, as their owners and their peers see them.

use std::borrow::Cow;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sidelane::{Error, Piece, Rights, handle};

use crate::errors::exception;
use crate::memory::{Adopted, Body, Buffer, Held};
use crate::waiting::{Engine, Operation};

/// Zeroed memory that peers can read and write with no code of this side's running.
///
/// The flags say what peers may do. Peers may be writing at any time, so it is reached by copying.
#[pyclass(frozen, module = "sidelane")]
pub struct Window {
    pub window: sidelane::Window,
    /// The addresses of the memory that it has adopted, which Python can reach too.
    adopted: Range<usize>,
}

fn rights(read: bool, write: bool, atomic: bool) -> Rights {
    let all = [(read, Rights::READ), (write, Rights::WRITE), (atomic, Rights::ATOMIC)];
    all.into_iter().filter(|(is_given, _)| *is_given).fold(Rights::NONE, |all, (_, one)| all | one)
}

/// Fails before a length that cannot be right has memory allocated for it.
fn check_range(offset: usize, len: usize, window_len: usize) -> sidelane::Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= window_len => Ok(()),
        _ => Err(Error::OutOfBounds { offset, len, window_len }),
    }
}

#[pymethods]
impl Window {
    #[new]
    #[pyo3(signature = (size, *, read = true, write = false, atomic = false))]
    fn new(py: Python<'_>, size: usize, read: bool, write: bool, atomic: bool) -> PyResult<Self> {
        let window = py.detach(|| sidelane::Window::new(size, rights(read, write, atomic)));
        Ok(Self { window: window.map_err(exception)?, adopted: 0..0 })
    }

    /// Make a window of a writable, contiguous object such as an array, with no copy.
    ///
    /// It can be this side's end of a scattered transfer on any transport, but cannot be sent to a
    /// peer over shared memory.
    #[staticmethod]
    #[pyo3(signature = (memory, *, read = true, write = false, atomic = false))]
    fn adopt(memory: &Bound<'_, PyAny>, read: bool, write: bool, atomic: bool) -> PyResult<Self> {
        let memory = Adopted::of(memory)?;
        let adopted = memory.addresses();
        let window = sidelane::Window::adopt(memory, rights(read, write, atomic));
        Ok(Self { window: window.map_err(exception)?, adopted })
    }

    fn __len__(&self) -> usize {
        self.window.size()
    }

    /// Copy `size` bytes out.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        size: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        check_range(offset, size, self.window.size()).map_err(exception)?;
        PyBytes::new_with(py, size, |into| self.window.read(offset, into).map_err(exception))
    }

    /// Copy a bytes-like object in, which may be a part of the window's own memory.
    fn write(&self, offset: usize, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let held = Held::bytes_of(data)?;
        let (bytes, source) = (held.get().bytes(), held.get().addresses());
        // A slice must not change while it is borrowed.
        let overlaps = source.start < self.adopted.end && self.adopted.start < source.end;
        let bytes = if overlaps { Cow::Owned(bytes.to_vec()) } else { Cow::Borrowed(bytes) };
        self.window.write(offset, &bytes).map_err(exception)
    }

    /// Add to the 8-byte word at `offset`, and return what it held.
    fn fetch_add(&self, offset: usize, add: i128) -> PyResult<u64> {
        self.window.fetch_add(offset, wrapped(add)).map_err(exception)
    }

    /// Store `new` in the 8-byte word at `offset` if it holds `expected`, and return what it held.
    fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> PyResult<u64> {
        self.window.compare_swap(offset, expected, new).map_err(exception)
    }

    fn __repr__(&self) -> String {
        format!("<sidelane.Window of {} bytes>", self.window.size())
    }
}

/// The sum wraps, so a negative number subtracts.
fn wrapped(add: i128) -> u64 {
    add as u64
}

#[pyclass(frozen, module = "sidelane._native")]
pub struct RemoteWindow {
    pub connection: handle::Connection,
    pub engine: Engine,
    pub window: sidelane::RemoteWindow,
    pub header: Vec<u8>,
}

impl RemoteWindow {
    fn parts(&self) -> (handle::Connection, sidelane::RemoteWindow) {
        (self.connection.clone(), self.window)
    }
}

#[pymethods]
impl RemoteWindow {
    #[getter]
    fn header(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.header)
    }

    fn __len__(&self) -> usize {
        self.window.size()
    }

    fn read(&self, offset: usize, size: usize) -> Operation {
        let (connection, window) = self.parts();
        let read = async move {
            let buf = connection.read(&window, offset, size).await?;
            Ok(Buffer::new(buf, connection.handle().clone()))
        };
        Operation::new(&self.engine, read).moving(size)
    }

    fn write(
        &self,
        offset: usize,
        data: &Bound<'_, PyAny>,
        notice: Option<u32>,
    ) -> PyResult<Operation> {
        let ((connection, window), body) = (self.parts(), Body::of(data)?);
        let len = body.len();
        let write = async move {
            check_range(offset, len, window.size())?;
            let from = body.stage_in_pool(|len| connection.handle().alloc(len)).await?;
            match notice {
                Some(notice) => connection.write_notify(&window, offset, from, notice).await?,
                None => connection.write(&window, offset, from).await?,
            }
            body.note_sent();
            Ok(())
        };
        Ok(Operation::new(&self.engine, write).moving(len))
    }

    fn fetch_add(&self, offset: usize, add: i128) -> Operation {
        let (connection, window) = self.parts();
        let add = async move { connection.fetch_add(&window, offset, wrapped(add)).await };
        Operation::new(&self.engine, add)
    }

    fn compare_swap(&self, offset: usize, expected: u64, new: u64) -> Operation {
        let (connection, window) = self.parts();
        let swap = async move { connection.compare_swap(&window, offset, expected, new).await };
        Operation::new(&self.engine, swap)
    }

    fn read_many(&self, local: &Window, pieces: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let ((connection, window), local, pieces) =
            (self.parts(), local.window.clone(), list(pieces)?);
        let read = async move { connection.read_many(&window, &local, &pieces).await };
        Ok(Operation::new(&self.engine, read))
    }

    fn write_many(&self, local: &Window, pieces: &Bound<'_, PyAny>) -> PyResult<Operation> {
        let ((connection, window), local, pieces) =
            (self.parts(), local.window.clone(), list(pieces)?);
        let write = async move { connection.write_many(&window, &local, &pieces).await };
        Ok(Operation::new(&self.engine, write))
    }
}

/// It takes one more than is allowed, so that an endless iterator gets the library's error.
fn list(pieces: &Bound<'_, PyAny>) -> PyResult<Vec<Piece>> {
    let piece = |item: PyResult<Bound<'_, PyAny>>| {
        let [local, remote, len] = item?.extract()?;
        Ok(Piece { local, remote, len })
    };
    pieces.try_iter()?.take(Piece::MAX_COUNT + 1).map(piece).collect()
}
