//! Drives an exchange against a stream whose bytes, and their cuts, a fuzzer chooses.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use sidelane_polling::Doorbell;

use super::exchange::Exchange;
use super::input::{Input, SCRATCH};
use super::output::Output;
use super::record::{HEADER, Record};
use super::sys;
use crate::config::Settings;
use crate::memory::{Account, Direction, Holdings, Piece, Tab, Transfer};
use crate::transport::fuzzing::{SMALL_MESSAGE, read_frame};
use crate::transport::{Action, Borrowed, Frames as _, Operation, Terms};
use crate::wire::frame::{LOAN, Loan};
use crate::wire::{Violation, WindowKey};
use crate::{Policy, Rights, Window};

const RING: usize = 4096;
const WINDOW: usize = 512;
/// What the window that can only be read holds.
const CANARY: u8 = 0xca;

thread_local!(static ACCOUNT: RefCell<Account> = {
    let (hugepages, numa, loan_bytes) = (Policy::Off, Policy::Off, Some(2048));
    let settings = Settings { pool_size: 1 << 20, hugepages, numa, loan_bytes, ..Settings::default() };
    RefCell::new(Account::new(&settings, &Doorbell::new().expect("an eventfd")).expect("memory"))
});

struct Subject<'a> {
    exchange: Exchange,
    input: Input,
    output: Output,
    tab: Tab<'a>,
    scratch: Vec<u8>,
    ours: UnixStream,
    theirs: UnixStream,
    /// All that it has written.
    written: Vec<u8>,
    /// The first allows everything. Slot 1 has the second, and slot 0 either.
    windows: [Window; 2],
}

impl Subject<'_> {
    fn receive(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        self.theirs.write_all(bytes).expect("the socket has room");
        let mut left = bytes.len();
        while left > 0 {
            let read = |sinks: &mut [sys::Sink<'_>]| sys::receive(self.ours.as_fd(), sinks);
            let read =
                self.input.read((&mut self.exchange, &mut self.tab), &mut self.scratch, read);
            left -= read.expect("bytes are waiting")?.len;
        }
        Ok(())
    }

    fn deliver(&mut self, forgoes: bool) -> Result<(), Violation> {
        let Exchange { inbox, fetching, .. } = &mut self.exchange;
        let Some(mut frames) = inbox.frames()? else { return Ok(()) };
        assert!(frames.current().body.as_ptr().addr().is_multiple_of(8));
        if let Some(loan) = read_frame(frames.current()) {
            match fetching.take(loan.len, &mut self.tab)? {
                Borrowed::Fetched(message) => assert_eq!(message.buf.len(), loan.len),
                Borrowed::NoRoom(_) if forgoes => fetching.pass(),
                _ => return Ok(()),
            }
        }
        frames.step_past();
        let passed = frames.passed();
        inbox.consume(passed);
        Ok(())
    }

    /// Has the socket take all that is offered, and the output believe in no more than `most`.
    fn send(&mut self, most: usize) {
        if self.output.is_empty() {
            self.exchange.fill(&mut self.output);
        }
        let outcome = self.output.write(&mut self.exchange.outbox.buffer, |sources| {
            let mut bytes = vec![0; sys::send(self.ours.as_fd(), sources)?];
            self.theirs.read_exact(&mut bytes)?;
            self.written.extend(bytes.iter().take(most));
            std::io::Result::Ok(bytes.len().min(most))
        });
        outcome.expect("the socket has room");
    }

    /// Does something that the application might.
    fn act(&mut self, what: u8, len: usize) {
        let Exchange { outbox, lending, asking, serving, .. } = &mut self.exchange;
        let key = WindowKey::first(WINDOW, Rights::ALL);
        let buf = self.tab.account.pool.alloc(len + 1).expect("the steps are few");
        let mut start = |action| {
            let operation = Operation { token: 0, key, offset: 0, action, notice: None };
            asking.start(operation, outbox.committed(), 0);
        };
        match what % 8 {
            0 => start(Action::Read(buf)),
            1 => start(Action::Write(buf.freeze())),
            2 => start(Action::FetchAdd(1)),
            3 | 4 => {
                let direction = if what % 8 == 3 { Direction::Read } else { Direction::Write };
                let pieces = [Piece { local: 0, remote: 0, len }];
                let transfer = Transfer::new(0, direction, (key, &self.windows[0]), &pieces);
                asking.begin_transfer(transfer.expect("it is in bounds"));
            }
            5 if outbox.has_room() && lending.has_room() => {
                outbox.put(LOAN, &[], &Loan { place: 0, len: buf.len(), key: 0 }.encode());
                lending.add(outbox.committed(), buf.freeze());
            }
            6 => {
                serving.withdraw(0);
                self.output.withdraw(0);
            }
            // A generation always names the same window.
            _ => serving.grant(0, len as u32 % 4, &self.windows[len % 4 / 2]),
        }
    }

    fn step(&mut self, step: u8, bytes: &mut &[u8]) -> Option<()> {
        let mut next = || bytes.split_off_first().copied();
        match step % 8 {
            // A header of small numbers, which a fuzzer would take long to find byte by byte.
            0 | 1 => {
                let mut header = [0; HEADER];
                for at in [0, 1, 4, 8, 16, 24] {
                    header[at] = next()?;
                }
                self.receive(&header).ok()?;
            }
            2 => self.receive(bytes.split_off(..usize::from(step / 8))?).ok()?,
            3 => self.receive(&vec![next()?; next()?.into()]).ok()?,
            4 => self.deliver(step > 127).ok()?,
            5 => self.send(usize::from(next()?) << (step / 64)),
            6 => self.act(step / 8, next()?.into()),
            _ if step > 127 && self.exchange.fetching.progress().is_some() => {
                self.exchange.give_way()
            }
            _ => {
                let Exchange { outbox, lending, asking, .. } = &mut self.exchange;
                while lending.take_return(outbox.taken()).is_some() {}
                let pool = &mut self.tab.account.pool;
                while asking.take_done(pool).is_some() {}
                while asking.take_transferred(&mut self.output).is_some() {}
            }
        }
        Some(())
    }

    /// What it wrote is records, whatever was done to it, and the peer has kept to its rights.
    fn check(&self) {
        let mut rest = &self.written[..];
        while let Some((header, behind)) = rest.split_first_chunk() {
            let len = Record::decode(header).expect("our own record").payload_len();
            rest = behind.get(len..).unwrap_or_default();
        }
        let mut contents = [0; WINDOW];
        self.windows[1].read(0, &mut contents).expect("it is so long");
        assert_eq!(contents, [CANARY; WINDOW]);
    }
}

/// Each step is a byte that says what happens, and a few more for its details.
pub(crate) fn stream(bytes: &[u8]) {
    let mut bytes = &bytes[..bytes.len().min(1000)];
    ACCOUNT.with_borrow_mut(|account| {
        let holdings = Holdings::new(0, account.totals.clone());
        let terms =
            Terms { small_message: SMALL_MESSAGE, max_receive: 1 << 20, ..Terms::default() };
        let (ours, theirs) = UnixStream::pair().expect("descriptors");
        let windows = [Rights::ALL, Rights::READ]
            .map(|rights| Window::adopt(vec![CANARY; WINDOW], rights).expect("malloc aligns it"));
        let mut subject = Subject {
            exchange: Exchange::new(RING, terms).expect("memory"),
            input: Input::new(),
            output: Output::new(),
            tab: Tab { account, holdings: &holdings, is_peer_lost: false },
            scratch: vec![0; SCRATCH],
            ours,
            theirs,
            written: Vec::new(),
            windows,
        };
        (0..2).for_each(|at| subject.exchange.serving.grant(at, 1, &subject.windows[at as usize]));
        while bytes.split_off_first().and_then(|step| subject.step(*step, &mut bytes)).is_some() {}
        subject.check();
        drop(subject);
        assert_eq!((account.pool.free_bytes(), holdings.total()), (account.pool.size(), 0));
    });
}
