//! From values to bytes.

use serde::ser::{self, Serialize};

use super::{Error, error};

type Result<T = ()> = std::result::Result<T, Error>;

pub(super) trait Output {
    fn put(&mut self, bytes: &[u8]) -> Result;
}

/// Only counts.
impl Output for usize {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> Result {
        *self += bytes.len();
        Ok(())
    }
}

/// The room that is left.
impl Output for &mut [u8] {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> Result {
        let room = self.split_off_mut(..bytes.len()).ok_or_else(|| error("it has grown"))?;
        room.copy_from_slice(bytes);
        Ok(())
    }
}

pub(super) struct Writer<O>(pub(super) O);

impl<O: Output> Writer<O> {
    #[inline]
    fn length(&mut self, len: Option<usize>) -> Result<&mut Self> {
        let len =
            len.ok_or_else(|| error("a length is not known ahead, as with serde's flatten"))?;
        self.0.put(&(len as u64).to_le_bytes()).map(|()| self)
    }

    #[inline]
    fn variant(&mut self, index: u32) -> Result<&mut Self> {
        self.0.put(&index.to_le_bytes()).map(|()| self)
    }
}

macro_rules! numbers {
    ($($method:ident: $number:ty),+) => {$(
        #[inline]
        fn $method(self, value: $number) -> Result {
            self.0.put(&value.to_le_bytes())
        }
    )+};
}

impl<O: Output> ser::Serializer for &mut Writer<O> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    numbers! {
        serialize_u8: u8, serialize_u16: u16, serialize_u32: u32, serialize_u64: u64, serialize_u128: u128,
        serialize_i8: i8, serialize_i16: i16, serialize_i32: i32, serialize_i64: i64, serialize_i128: i128,
        serialize_f32: f32, serialize_f64: f64
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result {
        self.serialize_u8(value.into())
    }

    fn serialize_char(self, value: char) -> Result {
        self.0.put(value.encode_utf8(&mut [0; 4]).as_bytes())
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        self.serialize_bytes(value.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.length(Some(value.len()))?.0.put(value)
    }

    fn serialize_none(self) -> Result {
        self.serialize_bool(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.serialize_bool(true)?;
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result {
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        Ok(())
    }

    fn serialize_unit_variant(self, _: &str, index: u32, _: &str) -> Result {
        self.variant(index).map(drop)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(self, _: &str, index: u32, _: &str, value: &T) -> Result
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.variant(index)?)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self> {
        self.length(len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self> {
        self.length(len)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Self> {
        Ok(self)
    }

    fn serialize_tuple_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Self> {
        self.variant(index)
    }

    fn serialize_struct_variant(self, _: &str, index: u32, _: &str, _: usize) -> Result<Self> {
        self.variant(index)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// serde has a trait for each kind of compound value. Here all write their parts one after another.
macro_rules! compounds {
    ($($compound:ident: $($method:ident($($name:ty)?)),+ $({ $more:item })?;)+) => {$(
        impl<O: Output> ser::$compound for &mut Writer<O> {
            type Ok = ();
            type Error = Error;

            $(
                #[inline]
                fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result {
                    value.serialize(&mut **self)
                }
            )+

            $($more)?

            fn end(self) -> Result {
                Ok(())
            }
        }
    )+};
}

compounds! {
    SerializeSeq: serialize_element();
    SerializeTuple: serialize_element();
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeMap: serialize_key(), serialize_value();
    SerializeStruct: serialize_field(&str) { fn skip_field(&mut self, name: &str) -> Result { skipped(name) } };
    SerializeStructVariant: serialize_field(&str) { fn skip_field(&mut self, name: &str) -> Result { skipped(name) } };
}

/// Its reader would take the next field for it.
fn skipped(field: &str) -> Result {
    Err(error(&format!("the field {field} is left out; remove its skip_serializing_if")))
}
