//! Arguments and results as C passes them. Only C makes a [`Text`], a [`Data`] or an [`Out`].

use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Display;
use std::ptr::{self, NonNull};
use std::slice;
use std::time::Duration;

use crate::failure::{Failed, Result};
use crate::status::{ERR_HOST, ERR_UNSUPPORTED};

const FOREVER: i64 = -1;
/// No structure of options will come near it, so a larger size is a mistake.
const LONGEST_OPTIONS: usize = 4096;

#[inline(always)]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Failed::null(name))
}

/// A string of the caller's, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(&self) -> Option<&CStr> {
        // SAFETY: by the header's rules it ends in a zero, and lasts for the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    pub fn get(&self, name: &str) -> Result<&str> {
        let text = required(self.optional(), name)?.to_str();
        text.map_err(|_| Failed::invalid(format_args!("`{name}` is not UTF-8")))
    }
}

/// Where a result goes, or null. It is no reference, since another argument may point there too.
#[repr(transparent)]
pub struct Out<T>(Option<NonNull<T>>);

impl<T> Out<T> {
    /// For a result that the caller must take. Nothing is made if it has no place.
    #[inline(always)]
    pub fn fill(self, name: &str, make: impl FnOnce() -> Result<T>) -> Result {
        required(self.0, name)?;
        self.offer(make()?)
    }

    /// For a result that the caller may do without.
    #[inline(always)]
    pub fn offer(self, value: impl Into<T>) -> Result {
        if let Some(place) = self.0 {
            // SAFETY: by the header's rules it can be written during the call.
            unsafe { place.write(value.into()) };
        }
        Ok(())
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }
}

/// Whether there can be so many items at `start`.
pub fn check_array<T>(start: *const T, count: usize, name: &str) -> Result {
    if start.is_null() && count > 0 {
        Err(Failed::null(name))
    } else if count > isize::MAX as usize / size_of::<T>() {
        Err(Failed::invalid(format_args!("`{name}` cannot have a size of {count}")))
    } else {
        Ok(())
    }
}

/// Out of line, so that a send which has its bytes pays for two branches and no more.
#[cold]
#[inline(never)]
fn check_absent_array<T>(start: *const T, count: usize, name: &str) -> Result {
    check_array(start, count, name)
}

/// # Safety
///
/// Unless it is null, `start` has `count` items that do not change for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if start.is_null() || count > isize::MAX as usize / size_of::<T>() {
        return check_absent_array(start, count, name).map(|()| &[][..]);
    }
    // SAFETY: the caller vouches for it.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// Bytes of the caller's, or null. Their size is the next argument or field.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Data(*const c_void);

impl Data {
    /// # Safety
    ///
    /// `size` is the one that came with it.
    #[inline(always)]
    pub unsafe fn get(&self, size: usize, name: &str) -> Result<&[u8]> {
        // SAFETY: by the header's rules there are that many, and they last for the call.
        unsafe { array(self.0.cast(), size, name) }
    }
}

/// A structure that may be from an older or a newer header.
///
/// # Safety
///
/// All zeros is a valid value, and it has no padding.
pub unsafe trait Growable: Sized {
    /// Its size in the first release, which must not change when fields are added.
    const FIRST_SIZE: usize;

    fn zeroed() -> Self {
        // SAFETY: the trait's condition.
        unsafe { std::mem::zeroed() }
    }

    /// Fields that the caller lacks are zero, and so must those be that this library lacks.
    ///
    /// # Safety
    ///
    /// Unless it is null, `from` has `size` bytes, which begin as `Self` does.
    unsafe fn read(from: *const Self, size: usize, name: &str) -> Result<Self> {
        if from.is_null() {
            return Err(Failed::null(name));
        } else if !(Self::FIRST_SIZE..=LONGEST_OPTIONS).contains(&size) {
            return Err(Failed::invalid(format_args!("{size} is not the sizeof of `*{name}`")));
        }
        // SAFETY: the caller vouches for it.
        let bytes = unsafe { slice::from_raw_parts(from.cast::<u8>(), size) };
        let (known, newer) = bytes.split_at(size.min(size_of::<Self>()));
        if newer.iter().any(|byte| *byte != 0) {
            return Err(too_new(name));
        }
        let mut value = Self::zeroed();
        // SAFETY: `known` is no longer than the value, and holds its first fields.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len()) };
        Ok(value)
    }
}

fn too_new(name: &str) -> Failed {
    let message = format!("`{name}` sets something that this library is too old to know");
    Failed::new(ERR_UNSUPPORTED, message)
}

/// Says which of the `known` flags are set, and refuses any other.
pub fn flags<const N: usize>(bits: u64, known: [u64; N], name: &str) -> Result<[bool; N]> {
    match known.iter().fold(bits, |rest, flag| rest & !flag) {
        0 => Ok(known.map(|flag| bits & flag != 0)),
        _ => Err(too_new(name)),
    }
}

/// For ever is [`Duration::MAX`].
#[inline]
pub fn duration(nanoseconds: i64, name: &str) -> Result<Duration> {
    match nanoseconds {
        0.. => Ok(Duration::from_nanos(nanoseconds as u64)),
        FOREVER => Ok(Duration::MAX),
        _ => Err(Failed::invalid(format_args!("`{name}` is negative, and not SIDELANE_FOREVER"))),
    }
}

/// A zero, which would end the text early, is shown as an escape.
pub fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

/// A text for the caller to own. It is from `malloc`, since its owner may shorten it, and Rust's
/// allocator would need its length.
pub fn give_text(text: impl Display) -> Result<*mut c_char> {
    // SAFETY: the string is valid for the call.
    let copy = unsafe { libc::strdup(c_string(text).as_ptr()) };
    if copy.is_null() {
        Err(Failed::fixed(ERR_HOST, c"there is no memory for the text"))
    } else {
        Ok(copy)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_string_free(text: *mut c_char) {
    // SAFETY: it is null, or from `give_text`.
    unsafe { libc::free(text.cast()) };
}
