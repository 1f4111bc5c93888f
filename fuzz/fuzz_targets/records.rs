#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sidelane::fuzzing::records(bytes));
