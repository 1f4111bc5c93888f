//! An array's type and shape, and how they travel.
//!
//! ```text
//! 0         4      5      6            7   8                      a multiple of 64
//! | 93 S L A | kind | bits | dimensions | 0 | each length, u64 LE | zeros | items in C order |
//! ```
//!
//! The kinds are DLPack's type codes. It is all in the body, since calls and topics have no header.

use std::ffi::CStr;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

const MAGIC: [u8; 4] = *b"\x93SLA";
const FIXED_LEN: usize = 8;
const ALIGNMENT: usize = 64;
/// As in the buffer protocol and NumPy.
pub const MOST_DIMENSIONS: usize = 64;

const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
const FLOAT8_E4M3FN: u8 = 10;
const FLOAT8_E5M2: u8 = 12;

pub struct Dtype {
    pub name: &'static str,
    pub kind: u8,
    pub bits: u8,
    /// Its spelling in the buffer protocol, if it has one.
    pub format: Option<&'static CStr>,
}

const fn dtype(name: &'static str, kind: u8, bits: u8, format: Option<&'static CStr>) -> Dtype {
    Dtype { name, kind, bits, format }
}

static DTYPES: [Dtype; 17] = [
    dtype("bool", BOOL, 8, Some(c"?")),
    dtype("int8", INT, 8, Some(c"b")),
    dtype("int16", INT, 16, Some(c"h")),
    dtype("int32", INT, 32, Some(c"i")),
    dtype("int64", INT, 64, Some(c"l")),
    dtype("uint8", UINT, 8, Some(c"B")),
    dtype("uint16", UINT, 16, Some(c"H")),
    dtype("uint32", UINT, 32, Some(c"I")),
    dtype("uint64", UINT, 64, Some(c"L")),
    dtype("float16", FLOAT, 16, Some(c"e")),
    dtype("float32", FLOAT, 32, Some(c"f")),
    dtype("float64", FLOAT, 64, Some(c"d")),
    dtype("complex64", COMPLEX, 64, Some(c"Zf")),
    dtype("complex128", COMPLEX, 128, Some(c"Zd")),
    dtype("bfloat16", BFLOAT, 16, None),
    dtype("float8_e4m3fn", FLOAT8_E4M3FN, 8, None),
    dtype("float8_e5m2", FLOAT8_E5M2, 8, None),
];

#[pyfunction]
pub fn dtype_names() -> Vec<&'static str> {
    DTYPES.iter().map(|dtype| dtype.name).collect()
}

impl Dtype {
    pub fn find(kind: u8, bits: u8) -> Option<&'static Self> {
        DTYPES.iter().find(|dtype| (dtype.kind, dtype.bits) == (kind, bits))
    }

    /// From the buffer protocol's description of an item.
    pub fn of_format(format: &[u8], size: usize) -> Option<&'static Self> {
        let letters = match format {
            [b'@' | b'=' | b'<', letters @ ..] => letters,
            letters => letters,
        };
        let kind = match letters {
            b"?" => BOOL,
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => INT,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => UINT,
            b"e" | b"f" | b"d" => FLOAT,
            b"Zf" | b"Zd" | b"F" | b"D" => COMPLEX,
            _ => return None,
        };
        Self::find(kind, u8::try_from(size).ok()?.checked_mul(8)?)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> PyErr {
        let names = dtype_names().join(", ");
        PyTypeError::new_err(format!("an array's type must be one of {names}; this is {what}"))
    }

    pub fn size(&self) -> usize {
        usize::from(self.bits / 8)
    }
}

/// No length is negative, and no product of lengths and the item's size overflows.
#[derive(Clone)]
pub struct Layout {
    pub(super) dtype: &'static Dtype,
    shape: Vec<isize>,
}

impl Layout {
    pub(super) fn new(dtype: &'static Dtype, shape: Vec<isize>) -> PyResult<Self> {
        let grow =
            |bytes: isize, len: &isize| bytes.checked_mul((*len).max(1)).filter(|_| *len >= 0);
        if shape.len() > MOST_DIMENSIONS
            || shape.iter().try_fold(dtype.size() as isize, grow).is_none()
        {
            return Err(PyValueError::new_err(format!("no array can have the shape {shape:?}")));
        }
        Ok(Self { dtype, shape })
    }

    pub fn named(dtype: &str, shape: Vec<isize>) -> PyResult<Self> {
        let found = DTYPES.iter().find(|known| known.name == dtype);
        Self::new(found.ok_or_else(|| Dtype::unsupported(dtype))?, shape)
    }

    /// That of a message which is exactly one array.
    pub(super) fn read(message: &[u8]) -> PyResult<Self> {
        let invalid = || {
            PyValueError::new_err("the message is not an array; send sidelane.Array(data) for that")
        };
        let Some(&[kind, bits, dimensions, 0, ref lengths @ ..]) = message.strip_prefix(&MAGIC)
        else {
            return Err(invalid());
        };
        let lengths = lengths.as_chunks().0.get(..dimensions.into()).ok_or_else(invalid)?;
        let shape = lengths.iter().copied().map(isize::from_le_bytes).collect();
        let layout = Self::new(Dtype::find(kind, bits).ok_or_else(invalid)?, shape)?;
        if layout.message_len() == message.len() { Ok(layout) } else { Err(invalid()) }
    }

    /// Returns the rest of `message`, which is for the items.
    pub fn write_preamble<'a>(&self, message: &'a mut [u8]) -> &'a mut [u8] {
        let (preamble, items) = message.split_at_mut(self.preamble_len());
        let fixed = [self.dtype.kind, self.dtype.bits, self.shape.len() as u8, 0];
        let lengths = self.shape.iter().flat_map(|len| len.to_le_bytes());
        let bytes = MAGIC.into_iter().chain(fixed).chain(lengths).chain(std::iter::repeat(0));
        preamble.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
        items
    }

    pub(super) fn shape(&self) -> &[isize] {
        &self.shape
    }

    /// The strides, in bytes, of items that are packed in C order.
    pub(super) fn packed_strides(&self) -> Vec<isize> {
        let after = |axis: usize| self.shape[axis + 1..].iter().map(|len| (*len).max(1));
        let stride = |axis| after(axis).product::<isize>() * self.dtype.size() as isize;
        (0..self.shape.len()).map(stride).collect()
    }

    pub(super) fn items_len(&self) -> usize {
        self.shape.iter().product::<isize>() as usize * self.dtype.size()
    }

    pub(super) fn preamble_len(&self) -> usize {
        (FIXED_LEN + 8 * self.shape.len()).next_multiple_of(ALIGNMENT)
    }

    pub fn message_len(&self) -> usize {
        self.preamble_len() + self.items_len()
    }
}
