//! What the benchmark's client and server tell each other.
//!
//! The client's hello says what the connection is for, and the server's says where it runs. Each
//! connection's payloads are numbered from 1 and have no header. A message with a header is a
//! tally: the client sends the number of its last payload, and the server answers with the errors
//! that it has found.

use std::time::Duration;

use sidelane::{Idle, Pages, WorkerReport};

use crate::payload::Pattern;
use crate::{Mode, Op, Placement, Workload};

const MAGIC: u8 = b'B';
const VERSION: u8 = 2;
/// Follows the version in a checkup's hello.
const CHECKUP: u8 = b'C';
/// What a server says to a hello of a later release, such as the first release to a checkup.
pub(crate) const UNKNOWN_WORKLOAD: &str = "this server does not know that workload";
/// Longer than a run waits for a silent server.
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);
/// The most memory that the windows of a run may take on one side.
pub(crate) const MAX_WINDOW_BYTES: usize = 4 << 30;

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Traffic(Terms),
    Silence,
    Checkup,
}

/// What both ends of a connection must know of its traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) mode: Mode,
    pub(crate) op: Op,
    pub(crate) size: usize,
    pub(crate) verify: bool,
    /// How many payloads a window holds. A power of two.
    pub(crate) slots: usize,
    /// Whether even a spinning target must be told of each write.
    pub(crate) always_notifies: bool,
    pub(crate) client_sleeps: bool,
}

impl Terms {
    pub(crate) fn pattern(&self) -> Pattern {
        Pattern::new(self.size, self.verify)
    }

    #[inline(always)]
    pub(crate) fn slot(&self, sequence: u64) -> usize {
        sequence as usize & (self.slots - 1)
    }

    /// Whether a write must announce itself to a target that idles like this.
    pub(crate) fn notifies(&self, target_sleeps: bool) -> bool {
        self.always_notifies || (self.mode == Mode::Latency && target_sleeps)
    }
}

impl Purpose {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut hello = vec![MAGIC, VERSION];
        if let Self::Traffic(terms) = self {
            hello.extend([terms.mode as u8, terms.op as u8, terms.slots.ilog2() as u8]);
            hello.extend([terms.verify, terms.always_notifies, terms.client_sleeps].map(u8::from));
            hello.extend(terms.size.to_le_bytes());
        } else if *self == Self::Checkup {
            hello.push(CHECKUP);
        }
        hello
    }

    pub(crate) fn decode(hello: &[u8]) -> Result<Self, &'static str> {
        match hello {
            [MAGIC, VERSION] => Ok(Self::Silence),
            [MAGIC, VERSION, CHECKUP] => Ok(Self::Checkup),
            [MAGIC, VERSION, terms @ ..] => {
                decode_terms(terms).map(Self::Traffic).ok_or(UNKNOWN_WORKLOAD)
            }
            _ => Err(
                "this is `sidelane bench serve`, and the client is not a bench of the same version",
            ),
        }
    }
}

fn decode_terms(bytes: &[u8]) -> Option<Terms> {
    let (&[mode, op, slots, verify, notifies, sleeps], size) = bytes.split_first_chunk()?;
    let terms = Terms {
        mode: *[Mode::Latency, Mode::Stream].get(usize::from(mode))?,
        op: *Op::ALL.get(usize::from(op))?,
        size: usize::from_le_bytes(*size.first_chunk()?),
        verify: verify != 0,
        slots: 1_usize.checked_shl(slots.into())?,
        always_notifies: notifies != 0,
        client_sleeps: sleeps != 0,
    };
    let fits = terms.size <= Workload::MAX_SIZE
        && terms.slots <= Workload::MAX_IN_FLIGHT
        && terms.size * terms.slots <= MAX_WINDOW_BYTES;
    fits.then_some(terms)
}

const IDLES: [Idle; 3] = [Idle::Spin, Idle::Adaptive, Idle::Sleep];
const PAGES: [Pages; 4] = [Pages::Ordinary, Pages::Transparent, Pages::Huge2MiB, Pages::Huge1GiB];

pub(crate) fn encode_worker(worker: &WorkerReport) -> Vec<u8> {
    let idle = IDLES.iter().position(|idle| *idle == worker.idle).unwrap_or(0);
    let pages = PAGES.iter().position(|pages| *pages == worker.pool.pages).unwrap_or(0);
    let core = worker.core.map_or(u16::MAX, |core| core as u16).to_le_bytes();
    vec![MAGIC, VERSION, idle as u8, pages as u8, core[0], core[1]]
}

pub(crate) fn decode_worker(hello: &[u8]) -> Option<Placement> {
    let &[MAGIC, VERSION, idle, pages, low, high] = hello.first_chunk()? else { return None };
    let core = Some(u16::from_le_bytes([low, high])).filter(|core| *core != u16::MAX);
    let (idle, pages) = (IDLES.get(usize::from(idle))?, PAGES.get(usize::from(pages))?);
    Some(Placement::new(core.map(usize::from), *idle, *pages))
}

pub(crate) fn read_tally(header: &[u8]) -> u64 {
    header.try_into().map_or(u64::MAX, u64::from_le_bytes)
}

/// Writes payload `sequence` into `slot` of the peer's window.
#[inline(always)]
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
    pattern: &Pattern,
    sequence: u64,
) -> sidelane::Result<()> {
    endpoint.send_with(conn, pattern.size, encoder(pattern, sequence))
}

#[inline(always)]
pub(crate) fn call_payload(
    endpoint: &mut sidelane::Endpoint,
    conn: sidelane::ConnId,
    pattern: &Pattern,
    sequence: u64,
) -> sidelane::Result<()> {
    endpoint
        .call_with(conn, 0, pattern.size, encoder(pattern, sequence), CALL_TIMEOUT, sequence)
        .map(drop)
}

#[inline(always)]
pub(crate) fn encoder(pattern: &Pattern, sequence: u64) -> impl FnOnce(&mut [u8]) -> usize {
    #[inline(always)]
    move |bytes| {
        pattern.fill(bytes, sequence);
        bytes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_reads_back_unless_it_is_cut_or_asks_too_much() {
        let mut workload = Workload::new(Mode::Latency, Op::Write, 4096);
        workload.in_flight = Some(5);
        let terms = workload.terms(Idle::Sleep);
        for purpose in [Purpose::Silence, Purpose::Traffic(terms)] {
            let hello = purpose.encode();
            assert_eq!(Purpose::decode(&hello), Ok(purpose));
            assert!(Purpose::decode(&hello[..hello.len() - 1]).is_err());
        }
        for greedy in [Terms { slots: 1 << 63, ..terms }, Terms { size: 1 << 30, ..terms }] {
            assert!(Purpose::decode(&Purpose::Traffic(greedy).encode()).is_err());
        }
    }
}
