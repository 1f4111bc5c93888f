//! What the benchmark's client and server tell each other.
//!
//! The client's hello is its workload, and the server's says where it runs. Payloads are numbered
//! from 1 and have no header. A message with a header is a tally: the client sends the number of
//! its last payload, and the server answers with the errors that it has found.

use sidelane::{Idle, Pages, WorkerReport};

use crate::Placement;
use crate::payload::Pattern;

const MAGIC: u8 = b'B';
const VERSION: u8 = 1;
/// A stream of one-sided operations keeps about this much on its way.
const BYTES_IN_FLIGHT: usize = 16 << 20;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Round trips, one at a time.
    Latency,
    /// A stream in one direction, as fast as it will go.
    Stream,
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// A message. A round trip is one each way.
    Send,
    /// A one-sided write. A round trip is one each way, each seen by its target.
    Write,
    /// A one-sided read.
    Read,
    /// Fetch-and-add, alternating with compare-and-swap when verifying.
    Atomic,
}

impl Op {
    /// Every operation.
    pub const ALL: [Self; 4] = [Self::Send, Self::Write, Self::Read, Self::Atomic];

    /// As it is typed on the command line.
    pub fn name(self) -> &'static str {
        ["send", "write", "read", "atomic"][self as usize]
    }
}

/// What a run does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workload {
    /// Round trips or a stream.
    pub mode: Mode,
    /// The operation.
    pub op: Op,
    /// The bytes in each. Always 8 for atomics.
    pub size: usize,
    /// Whether every byte is written and checked, however large the payload.
    pub verify: bool,
}

impl Workload {
    /// The largest payload.
    pub const MAX_SIZE: usize = 1 << 30;

    /// A workload that does not verify.
    pub fn new(mode: Mode, op: Op, size: usize) -> Self {
        Self { mode, op, size: if op == Op::Atomic { 8 } else { size }, verify: false }
    }

    pub(crate) fn pattern(&self) -> Pattern {
        Pattern::new(self.size, self.verify)
    }

    /// How many one-sided operations are on their way at most.
    pub(crate) fn depth(&self) -> usize {
        match self.mode {
            Mode::Latency => 1,
            Mode::Stream => (BYTES_IN_FLIGHT / self.size.max(1)).clamp(1, 32),
        }
    }

    /// How many payloads the server's window holds. Two for reads, so that a stale one shows.
    pub(crate) fn slots(&self) -> usize {
        match self.op {
            Op::Write if self.verify => self.depth(),
            Op::Read => 2,
            _ => 1,
        }
    }

    /// Whether a write must announce itself to a target that idles like this.
    pub(crate) fn notifies(&self, target_sleeps: bool) -> bool {
        self.verify || (self.mode == Mode::Latency && (target_sleeps || self.size == 0))
    }

    pub(crate) fn encode(&self, idle: Idle) -> Vec<u8> {
        let flags =
            [self.mode as u8, self.op as u8, self.verify.into(), (idle != Idle::Spin).into()];
        [&[MAGIC, VERSION][..], &flags, &self.size.to_le_bytes()].concat()
    }

    /// Returns the workload, and whether the client sleeps.
    pub(crate) fn decode(hello: &[u8]) -> Result<(Self, bool), &'static str> {
        let Some((&[MAGIC, VERSION, mode, op, verify, sleeps], size)) = hello.split_first_chunk()
        else {
            return Err(
                "this is `sidelane bench serve`, and the client is not a bench of the same version",
            );
        };
        let mode = [Mode::Latency, Mode::Stream].get(usize::from(mode));
        let size = size
            .first_chunk()
            .map(|size| usize::from_le_bytes(*size))
            .filter(|size| *size <= Self::MAX_SIZE);
        match (mode, Op::ALL.get(usize::from(op)), size) {
            (Some(mode), Some(op), Some(size)) => {
                Ok((Self { verify: verify != 0, ..Self::new(*mode, *op, size) }, sleeps != 0))
            }
            _ => Err("this server does not know that workload"),
        }
    }
}

const IDLES: [(Idle, &str); 3] =
    [(Idle::Spin, "spin"), (Idle::Adaptive, "adaptive"), (Idle::Sleep, "sleep")];
const PAGES: [Pages; 4] = [Pages::Ordinary, Pages::Transparent, Pages::Huge2MiB, Pages::Huge1GiB];

impl Placement {
    pub(crate) fn encode(worker: &WorkerReport) -> Vec<u8> {
        let idle = IDLES.iter().position(|(idle, _)| *idle == worker.idle).unwrap_or(0);
        let pages = PAGES.iter().position(|pages| *pages == worker.pool.pages).unwrap_or(0);
        let core = worker.core.map_or(u16::MAX, |core| core as u16).to_le_bytes();
        vec![MAGIC, VERSION, idle as u8, pages as u8, core[0], core[1]]
    }

    pub(crate) fn decode(hello: &[u8]) -> Option<Self> {
        let &[MAGIC, VERSION, idle, pages, low, high] = hello.first_chunk()? else { return None };
        let pages = *PAGES.get(usize::from(pages))?;
        Some(Self {
            core: Some(u16::from_le_bytes([low, high]))
                .filter(|core| *core != u16::MAX)
                .map(usize::from),
            idle: IDLES.get(usize::from(idle))?.1.to_owned(),
            page_size: pages.size(),
            pages: pages.to_string(),
        })
    }
}

pub(crate) fn read_tally(header: &[u8]) -> u64 {
    header.try_into().map_or(u64::MAX, u64::from_le_bytes)
}

/// Writes payload `sequence` into `slot` of the peer's window.
#[inline]
pub(crate) fn write_payload(
    endpoint: &mut sidelane::Endpoint,
    (window, slot): (&sidelane::RemoteWindow, usize),
    pattern: Pattern,
    sequence: u64,
    notifies: bool,
) -> sidelane::Result<()> {
    let mut buf = endpoint.alloc(pattern.size)?;
    pattern.fill(&mut buf, sequence);
    let offset = slot * pattern.size;
    match notifies {
        true => endpoint.write_notify(window, offset, buf, sequence as u32, sequence)?,
        false => endpoint.write(window, offset, buf, sequence)?,
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn send_payload(
    endpoint: &mut sidelane::Endpoint,
    conn: sidelane::ConnId,
    pattern: Pattern,
    sequence: u64,
) -> sidelane::Result<()> {
    endpoint.send_with(
        conn,
        pattern.size,
        #[inline(always)]
        |bytes| {
            pattern.fill(bytes, sequence);
            bytes.len()
        },
    )
}
