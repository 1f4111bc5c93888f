use std::collections::BTreeMap;
use std::ffi::CString;
use std::net::Ipv4Addr;

use serde::Deserialize;

use super::read::MAX_DEPTH;
use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Newtype(i16);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Pair(u8, Unit);

/// Between them, these have all of serde's data model.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    End,
    Within(Box<Self>),
    Numbers(u16, u32, u64, u128, i8, i32, i64, i128, f32, f64),
    Text { letters: [char; 2], word: String, raw: CString },
    Many(Vec<Option<bool>>, BTreeMap<u8, ()>),
    Structs(Newtype, Pair, Ipv4Addr),
}

fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Vec<u8> {
    let mut space = vec![0xff; Bincode::max_len(value).unwrap()];
    assert_eq!(Bincode::encode(value, &mut space), space.len());
    space
}

fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    Bincode::decode(bytes).map_err(|error| error.to_string())
}

/// Values, and the bytes that bincode 1.3 makes of them.
fn samples() -> [(Value, &'static str); 5] {
    [
        (Value::Within(Value::End.into()), "0100000000000000"),
        (
            Value::Numbers(1, 2, 3, 4, -1, -2, -3, -4, 0.5, -2.0),
            "02000000010002000000030000000000000004000000000000000000000000000000fffe\
             fffffffdfffffffffffffffcffffffffffffffffffffffffffffff0000003f00000000000000c0",
        ),
        (
            Value::Text { letters: ['a', '€'], word: "hö".into(), raw: c"x".into() },
            "0300000061e282ac030000000000000068c3b6010000000000000078",
        ),
        (
            Value::Many(vec![None, Some(true)], [(7, ())].into()),
            "040000000200000000000000000101010000000000000007",
        ),
        (Value::Structs(Newtype(-2), Pair(9, Unit), Ipv4Addr::LOCALHOST), "05000000feff097f000001"),
    ]
}

#[test]
fn values_have_bincodes_bytes_and_need_them_all() {
    for (value, expected) in samples() {
        let bytes = encode(&value);
        assert_eq!(String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))), expected);
        assert_eq!(decode(&bytes), Ok(value));
        assert!((0..bytes.len()).all(|len| decode::<Value>(&bytes[..len]).is_err()));
    }
}

#[test]
fn any_damaged_byte_gives_an_error_or_the_value_that_it_spells() {
    for whole in samples().map(|(value, _)| encode(&value)) {
        for (at, byte) in (0..whole.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut bytes = whole.clone();
            bytes[at] = byte;
            if let Ok(value) = decode::<Value>(&bytes) {
                assert!(bytes.starts_with(&encode(&value)), "{bytes:?}");
            }
        }
    }
}

#[test]
fn a_peer_cannot_ask_for_endless_stack_memory_or_time() {
    let nested = |depth| decode::<Value>(&[[1, 0, 0, 0].repeat(depth - 1), vec![0; 4]].concat());
    assert!(nested(MAX_DEPTH).is_ok());
    assert_eq!(nested(MAX_DEPTH + 1).unwrap_err(), "they are nested more than 128 deep");
    assert!(decode::<Vec<()>>(&[0xff; 16]).unwrap_err().contains("a length is more"));
}

#[test]
fn a_value_that_outgrows_its_room_does_not_decode() {
    let value = std::sync::Mutex::new(vec![1_u8]);
    let mut space = encode(&value);
    value.lock().unwrap().push(2);
    let len = Bincode::encode(&value, &mut space);
    assert!(decode::<Vec<u8>>(&space[..len]).is_err());
}

#[test]
fn a_field_at_the_end_is_ignored_by_old_readers_and_needed_by_new_ones() {
    assert_eq!(decode(&encode(&(300_u32, true))), Ok(300_u32));
    assert!(decode::<(u32, bool)>(&encode(&300_u32)).is_err());
}

#[test]
fn a_skipped_field_is_refused_by_name() {
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
    }
    assert!(Bincode::max_len(&Sparse { note: None }).unwrap_err().to_string().contains("note"));
}
