//! DLPack 1.0, and its predecessor with no version, in both directions.
//!
//! Invariant: a managed tensor's deleter runs exactly once. Its capsule does that while it has its
//! first name, and whoever renames the capsule takes the duty over.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::{ptr, slice};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::layout::{Dtype, MOST_DIMENSIONS};
use super::{Array, Layout};

/// A device's type and number.
pub const CPU: (i32, i32) = (1, 0);
/// The type of device whose memory is the CPU's, pinned for CUDA.
const CUDA_HOST: i32 = 3;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const isize,
    /// In items. Null means packed in C order.
    strides: *const isize,
    byte_offset: usize,
}

type Deleter<M> = Option<unsafe extern "C" fn(*mut M)>;

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Self>,
    flags: u64,
    tensor: Tensor,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Deleter<Self>,
}

trait Managed: Sized + 'static {
    const NAME: &'static CStr;
    const USED_NAME: &'static CStr;

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self;
    fn deleter(&self) -> Deleter<Self>;
    /// With its flags, unless its layout is of an unknown version.
    fn tensor(&self) -> Option<(&Tensor, u64)>;
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
    const USED_NAME: &'static CStr = c"used_dltensor_versioned";

    fn new(tensor: Tensor, flags: u64, deleter: Deleter<Self>) -> Self {
        Self { version: [1, 0], context: ptr::null_mut(), deleter, flags, tensor }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn tensor(&self) -> Option<(&Tensor, u64)> {
        (self.version[0] == 1).then_some((&self.tensor, self.flags))
    }
}

impl Managed for Unversioned {
    const NAME: &'static CStr = c"dltensor";
    const USED_NAME: &'static CStr = c"used_dltensor";

    fn new(tensor: Tensor, _flags: u64, deleter: Deleter<Self>) -> Self {
        Self { tensor, context: ptr::null_mut(), deleter }
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }

    fn tensor(&self) -> Option<(&Tensor, u64)> {
        Some((&self.tensor, 0))
    }
}

/// The duty to run a managed tensor's deleter.
struct Owned<M: Managed>(*mut M);

// SAFETY: DLPack lets any thread run a deleter, and the tensor is not used otherwise.
unsafe impl<M: Managed> Send for Owned<M> {}
// SAFETY: as above.
unsafe impl<M: Managed> Sync for Owned<M> {}

impl<M: Managed> Owned<M> {
    /// # Safety
    ///
    /// `capsule` must be a live object, and the GIL held.
    unsafe fn take(capsule: *mut ffi::PyObject) -> Option<Self> {
        // SAFETY: a capsule of this name holds an `M`, and the new name is static.
        unsafe {
            (ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0).then(|| {
                let managed = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
                ffi::PyCapsule_SetName(capsule, M::USED_NAME.as_ptr());
                Self(managed.cast())
            })
        }
    }

    fn into_array(self) -> PyResult<Array> {
        // SAFETY: it is valid until its deleter runs.
        let known = unsafe { &*self.0 }.tensor();
        let known = known.filter(|(tensor, _)| tensor.ndim as usize <= MOST_DIMENSIONS);
        let (tensor, flags) = known.ok_or_else(|| PyBufferError::new_err(UNKNOWN))?;
        if ![CPU.0, CUDA_HOST].contains(&tensor.device[0]) {
            return Err(PyBufferError::new_err("the array is not in the CPU's memory"));
        }
        let dtype = Dtype::find(tensor.kind, tensor.bits).filter(|_| tensor.lanes == 1);
        let dtype = dtype.ok_or_else(|| {
            Dtype::unsupported(format_args!("DLPack's {} of {} bits", tensor.kind, tensor.bits))
        })?;
        let list = |start: *const isize| {
            // SAFETY: a list that is given has `ndim` entries.
            (!start.is_null())
                .then(|| unsafe { slice::from_raw_parts(start, tensor.ndim as usize) })
        };
        let layout = Layout::new(dtype, list(tensor.shape).unwrap_or_default().to_vec())?;
        let in_bytes = |stride: &isize| stride.wrapping_mul(dtype.size() as isize);
        let strides = list(tensor.strides).map(|strides| strides.iter().map(in_bytes).collect());
        let start = tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset);
        // SAFETY: this is how the producer describes the memory, which lasts until `self` drops.
        Ok(unsafe { Array::over(self, start, layout, strides, flags & READ_ONLY != 0) })
    }
}

impl<M: Managed> Drop for Owned<M> {
    fn drop(&mut self) {
        // SAFETY: see the invariant.
        unsafe { (*self.0).deleter().into_iter().for_each(|delete| delete(self.0)) };
    }
}

const UNKNOWN: &str = "__dlpack__ gave something other than a tensor of DLPack 1 or earlier";

pub fn import(data: &Bound<'_, PyAny>) -> PyResult<Array> {
    let py = data.py();
    // PyTorch exports such a tensor's memory as it is, with the wrong sign.
    if data.call_method0("is_neg").is_ok_and(|is_neg| is_neg.is_truthy().unwrap_or(false)) {
        return Err(PyBufferError::new_err("the tensor is negated lazily; use its resolve_neg()"));
    }
    let options = [("max_version", (1, 0))].into_py_dict(py)?;
    let capsule = match data.call_method("__dlpack__", (), Some(&options)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => data.call_method0("__dlpack__"),
        outcome => outcome,
    }?;
    // SAFETY: the object is alive, and the GIL is held.
    match unsafe { (Owned::take(capsule.as_ptr()), Owned::take(capsule.as_ptr())) } {
        (Some(owned), _) => Owned::<Versioned>::into_array(owned),
        (_, Some(owned)) => Owned::<Unversioned>::into_array(owned),
        _ => Err(PyBufferError::new_err(UNKNOWN)),
    }
}

/// A managed tensor of ours, and behind it all that it points to.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _strides: Vec<isize>,
    _array: Py<Array>,
}

/// Unless `copy` forbids it, a consumer that might write to a read-only array gets a copy, since
/// such a write would crash the process.
pub fn export<'py>(
    array: &Bound<'py, Array>,
    is_versioned: bool,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, readonly) = (array.py(), array.get().readonly);
    array.get().check_origin()?;
    let size = array.get().layout.dtype.size() as isize;
    let is_whole = array.get().strides.iter().all(|stride| stride % size == 0);
    let is_expressible = is_whole && (is_versioned || !readonly);
    let is_copied = copy.unwrap_or_else(|| !is_expressible || readonly && is_called_by_torch(py));
    if !is_copied && !is_expressible {
        return Err(PyBufferError::new_err("this consumer can take the array only as a copy"));
    }
    let (array, flags) = match is_copied {
        true => (Bound::new(py, array.get().copy(py)?)?, IS_COPIED),
        false => (array.clone(), if readonly { READ_ONLY } else { 0 }),
    };
    if is_versioned { wrap::<Versioned>(array, flags) } else { wrap::<Unversioned>(array, flags) }
}

/// PyTorch asks for the version that can say "read-only", and then makes a writable tensor.
fn is_called_by_torch(py: Python<'_>) -> bool {
    let caller = || -> PyResult<String> {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        frame.getattr("f_globals")?.get_item("__name__")?.extract()
    };
    caller().is_ok_and(|module| module.split('.').next() == Some("torch"))
}

fn wrap<M: Managed>(owner: Bound<'_, Array>, flags: u64) -> PyResult<Bound<'_, PyAny>> {
    let (py, array) = (owner.py(), owner.get());
    let (dtype, shape) = (array.layout.dtype, array.layout.shape());
    let strides: Vec<_> = array.strides.iter().map(|bytes| bytes / dtype.size() as isize).collect();
    let tensor = Tensor {
        data: array.start.cast(),
        device: CPU.into(),
        ndim: shape.len() as i32,
        kind: dtype.kind,
        bits: dtype.bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let managed = M::new(tensor, flags, Some(delete_exported::<M>));
    let exported = Box::new(Exported { managed, _strides: strides, _array: owner.unbind() });
    let owned = Owned(Box::into_raw(exported).cast::<M>());
    // SAFETY: the name is static, the GIL is held, and the result is a new reference or null.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(owned.0.cast(), M::NAME.as_ptr(), Some(drop_capsule::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)?
    };
    std::mem::forget(owned);
    Ok(capsule)
}

unsafe extern "C" fn drop_capsule<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL held, before it frees the capsule.
    drop(unsafe { Owned::<M>::take(capsule) });
}

unsafe extern "C" fn delete_exported<M: Managed>(managed: *mut M) {
    // SAFETY: `wrap` made it as the first field of such a box, and this runs once.
    let exported = unsafe { Box::from_raw(managed.cast::<Exported<M>>()) };
    // With the GIL, so that the message is let go now, and not at the next call of this module.
    Python::try_attach(|_| drop(exported));
}
