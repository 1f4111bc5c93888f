//! The messages of 9P2000.L, and the two that the rkey extension adds.

mod field;
#[cfg(test)]
mod tests;

pub(crate) use field::{Data, Field};
use field::{messages, records};
use rustix::io::Errno;

pub(crate) const VERSION: &[u8] = b"9P2000.L";
pub(crate) const NO_TAG: u16 = u16::MAX;
/// Stands for no fid, and for no user.
pub(crate) const NONE: u32 = u32::MAX;
pub(crate) const MAX_WALK: usize = 16;
pub(crate) const MIN_MSIZE: u32 = 4096;
pub(crate) const MAX_MSIZE: u32 = 1 << 20;
/// What a read or a write leaves of `msize` for its header.
pub(crate) const IO_HEADER: u32 = 24;

/// The rkey extension.
pub(crate) mod extension {
    /// What the hello's application bytes start with. The version follows.
    pub(crate) const MAGIC: &[u8] = b"9P";
    pub(crate) const HELLO: &[u8] = b"9P\x01";
    /// Every message is a small one, and so is never lent from a pool.
    pub(crate) const MSIZE: u32 = 16 << 10;
    pub(crate) const WINDOWS: usize = 64;
    pub(crate) const MAX_COUNT: u32 = 1 << 20;
}

/// The flags of Tlopen and Tlcreate, which are x86's.
pub(crate) mod open {
    pub(crate) const ACCESS: u32 = 3;
    pub(crate) const READ: u32 = 0;
    pub(crate) const WRITE: u32 = 1;
    pub(crate) const BOTH: u32 = 2;
    pub(crate) const EXCLUSIVE: u32 = 0o200;
    pub(crate) const TRUNCATE: u32 = 0o1000;
    pub(crate) const APPEND: u32 = 0o2000;
    pub(crate) const DATA_SYNC: u32 = 0o10_000;
    pub(crate) const DIRECTORY: u32 = 0o200_000;
    pub(crate) const SYNC: u32 = 0o4_000_000;
}

/// The bits that say which fields of a [`Change`] count.
pub(crate) mod valid {
    pub(crate) const MODE: u32 = 0x1;
    pub(crate) const UID: u32 = 0x2;
    pub(crate) const GID: u32 = 0x4;
    pub(crate) const SIZE: u32 = 0x8;
    pub(crate) const ATIME: u32 = 0x10;
    pub(crate) const MTIME: u32 = 0x20;
    pub(crate) const ATIME_GIVEN: u32 = 0x80;
    pub(crate) const MTIME_GIVEN: u32 = 0x100;
}

/// Every attribute up to `blocks`.
pub(crate) const BASIC_ATTRIBUTES: u64 = 0x7ff;
pub(crate) const REMOVE_DIRECTORY: u32 = 0x200;

records! {
    Header { size: u32, kind: u8, tag: u16 }
    Qid { kind: u8, version: u32, path: u64 }
    Time { seconds: u64, nanoseconds: u64 }
    Attributes {
        valid: u64, qid: Qid, mode: u32, uid: u32, gid: u32, links: u64, device: u64, size: u64,
        block_size: u64, blocks: u64, atime: Time, mtime: Time, ctime: Time, btime: Time,
        generation: u64, data_version: u64,
    }
    Change { valid: u32, mode: u32, uid: u32, gid: u32, size: u64, atime: Time, mtime: Time }
    Usage {
        kind: u32, block_size: u32, blocks: u64, free_blocks: u64, available_blocks: u64,
        files: u64, free_files: u64, id: u64, name_len: u32,
    }
    /// A range of a file, to its end if `length` is 0, and who claims it.
    Claim { start: u64, length: u64, pid: u32, host: Vec<u8> }
    /// `offset` is where to go on after it.
    DirEntry { qid: Qid, offset: u64, kind: u8, name: Vec<u8> }
    /// A range of a file, and the place in a client's window that it moves to or from.
    Span { fid: u32, offset: u64, count: u32, window: u16, at: u64 }
}

messages!(Request<'a> {
    8 Statfs { fid: u32 },
    12 Open { fid: u32, flags: u32 },
    14 Create { fid: u32, name: &'a [u8], flags: u32, mode: u32, gid: u32 },
    16 Symlink { dir: u32, name: &'a [u8], target: &'a [u8], gid: u32 },
    18 Mknod { dir: u32, name: &'a [u8], mode: u32, major: u32, minor: u32, gid: u32 },
    20 Rename { fid: u32, dir: u32, name: &'a [u8] },
    22 Readlink { fid: u32 },
    24 Getattr { fid: u32, mask: u64 },
    26 Setattr { fid: u32, change: Change },
    30 XattrWalk { fid: u32, new: u32, name: &'a [u8] },
    32 XattrCreate { fid: u32, name: &'a [u8], size: u64, flags: u32 },
    40 Readdir { fid: u32, offset: u64, count: u32 },
    50 Fsync { fid: u32, data_only: u32 },
    52 Lock { fid: u32, kind: u8, flags: u32, claim: Claim },
    54 Getlock { fid: u32, kind: u8, claim: Claim },
    70 Link { dir: u32, fid: u32, name: &'a [u8] },
    72 Mkdir { dir: u32, name: &'a [u8], mode: u32, gid: u32 },
    74 RenameAt { old_dir: u32, old_name: &'a [u8], dir: u32, name: &'a [u8] },
    76 UnlinkAt { dir: u32, name: &'a [u8], flags: u32 },
    100 Version { msize: u32, version: &'a [u8] },
    102 Auth { fid: u32, user: &'a [u8], tree: &'a [u8], uid: u32 },
    104 Attach { fid: u32, auth: u32, user: &'a [u8], tree: &'a [u8], uid: u32 },
    108 Flush { old_tag: u16 },
    110 Walk { fid: u32, new: u32, names: Vec<&'a [u8]> },
    116 Read { fid: u32, offset: u64, count: u32 },
    118 Write { fid: u32, offset: u64, data: Data<&'a [u8]> },
    120 Clunk { fid: u32 },
    122 Remove { fid: u32 },
    180 ReadWindow { span: Span },
    182 WriteWindow { span: Span },
});

messages!(Reply {
    7 Error { errno: u32 },
    9 Statfs { usage: Usage },
    13 Open { qid: Qid, iounit: u32 },
    15 Create { qid: Qid, iounit: u32 },
    17 Symlink { qid: Qid },
    19 Mknod { qid: Qid },
    21 Rename,
    23 Readlink { target: Vec<u8> },
    25 Getattr { attributes: Attributes },
    27 Setattr,
    31 XattrWalk { size: u64 },
    33 XattrCreate,
    41 Readdir { entries: Data<Vec<u8>> },
    51 Fsync,
    53 Lock { status: u8 },
    55 Getlock { kind: u8, claim: Claim },
    71 Link,
    73 Mkdir { qid: Qid },
    75 RenameAt,
    77 UnlinkAt,
    101 Version { msize: u32, version: Vec<u8> },
    105 Attach { qid: Qid },
    109 Flush,
    111 Walk { qids: Vec<Qid> },
    117 Read { data: Data<Vec<u8>> },
    119 Write { count: u32 },
    121 Clunk,
    123 Remove,
    181 ReadWindow { count: u32 },
    183 WriteWindow { count: u32 },
});

impl Header {
    pub(crate) const LEN: usize = 7;

    /// A message's header, if that gives the message's true size.
    pub(crate) fn of(message: &[u8]) -> Option<Self> {
        Self::take(&mut &*message).filter(|header| header.size as usize == message.len())
    }
}

impl Qid {
    pub(crate) const DIRECTORY: u8 = 0x80;
    pub(crate) const SYMLINK: u8 = 0x02;
}

impl From<Errno> for Reply {
    fn from(errno: Errno) -> Self {
        Self::Error { errno: errno.raw_os_error() as u32 }
    }
}

/// Whether it names one entry of a directory, and neither that directory nor its parent.
pub(crate) fn is_plain_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0))
}

/// Decodes any bytes, and checks that what was understood encodes to the same.
#[cfg(any(test, fuzzing))]
pub fn check_round_trip(bytes: &[u8]) {
    let resized = [&(bytes.len() as u32 + 4).to_le_bytes(), bytes].concat();
    for message in [bytes, &resized] {
        let tag = Header::of(message).unwrap_or_default().tag;
        Request::decode(message).iter().for_each(|found| assert_eq!(found.encode(tag), message));
        Reply::decode(message).iter().for_each(|found| assert_eq!(found.encode(tag), message));
    }
    let (mut rest, mut again) = (bytes, Vec::new());
    std::iter::from_fn(|| DirEntry::take(&mut rest)).for_each(|entry| entry.put(&mut again));
    assert!(bytes.starts_with(&again));
}
