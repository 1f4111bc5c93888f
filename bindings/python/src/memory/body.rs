//! What Python gives to be sent.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use sidelane::{Buf, Result, SharedBuf};

use super::copying::copy;
use super::{Array, Buffer, Held};

/// It can be read and dropped without the GIL.
pub enum Body {
    /// The commonest kind needs no view.
    Bytes(PyBackedBytes),
    BytesLike(Py<Held>),
    Buffer(Py<Buffer>, SharedBuf),
    Array(Py<Array>),
}

/// A body in a form that the library takes.
pub enum Staged<'a> {
    Bytes(&'a [u8]),
    Pooled(SharedBuf),
}

impl Body {
    pub fn of(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = data.cast::<PyBytes>() {
            Ok(Self::Bytes(bytes.clone().into()))
        } else if let Ok(buffer) = data.cast::<Buffer>() {
            Ok(Self::Buffer(buffer.clone().unbind(), buffer.get().freeze()?))
        } else if let Ok(array) = data.cast::<Array>() {
            array.get().check_origin()?;
            Ok(Self::Array(array.clone().unbind()))
        } else {
            Held::bytes_of(data).map(Self::BytesLike)
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::BytesLike(held) => held.get().bytes().len(),
            Self::Buffer(_, frozen) => frozen.len(),
            Self::Array(array) => array.get().layout.message_len(),
        }
    }

    /// Writes it to `space`, which has its length.
    pub fn write(&self, space: &mut [u8]) -> usize {
        match self {
            Self::Bytes(bytes) => copy(space, bytes),
            Self::BytesLike(held) => copy(space, held.get().bytes()),
            Self::Buffer(_, frozen) => copy(space, frozen),
            Self::Array(array) => array.get().gather(array.get().layout.write_preamble(space)),
        }
        space.len()
    }

    /// An array is gathered into a buffer from `alloc`.
    pub async fn stage<F: Future<Output = Result<Buf>>>(
        &self,
        alloc: impl FnOnce(usize) -> F,
    ) -> Result<Staged<'_>> {
        Ok(match self {
            Self::Bytes(bytes) => Staged::Bytes(bytes),
            Self::BytesLike(held) => Staged::Bytes(held.get().bytes()),
            Self::Buffer(_, frozen) => Staged::Pooled(frozen.clone()),
            Self::Array(_) => Staged::Pooled(self.stage_in_pool(alloc).await?),
        })
    }

    /// As [`stage`](Self::stage), and bytes are copied into a buffer too.
    pub async fn stage_in_pool<F: Future<Output = Result<Buf>>>(
        &self,
        alloc: impl FnOnce(usize) -> F,
    ) -> Result<SharedBuf> {
        if let Self::Buffer(_, frozen) = self {
            return Ok(frozen.clone());
        }
        let mut buf = alloc(self.len()).await?;
        self.write(&mut buf);
        Ok(buf.freeze())
    }

    /// A buffer then no longer keeps its memory from the pool.
    pub fn note_sent(&self) {
        if let Self::Buffer(buffer, _) = self {
            buffer.get().note_sent();
        }
    }
}
