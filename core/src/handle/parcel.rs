//! The box that a [`Call`](super::Call) keeps its contents in.
//!
//! They are some 270 bytes, and Tokio moves a task about seven times as it spawns it. Unboxed, that was a
//! sixth of a server's time. A thread keeps its emptied boxes, so that serving allocates nothing.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use super::inbound::MOST_UNREAD;
use super::served::Served;

type Shell = Box<Option<Served>>;

thread_local! {
    static EMPTIED: RefCell<Vec<Shell>> = const { RefCell::new(Vec::new()) };
}

#[derive(derive_more::Debug)]
#[debug("{:?}", **self)]
pub(super) struct Parcel(Option<Shell>);

impl Parcel {
    #[inline(always)]
    pub(super) fn of(contents: impl FnOnce() -> Option<Served>) -> Option<Self> {
        let emptied = EMPTIED.try_with(|emptied| emptied.borrow_mut().pop());
        let mut parcel = Self(Some(emptied.ok().flatten().unwrap_or_default()));
        parcel.0.as_mut()?.get_or_insert(contents()?);
        Some(parcel)
    }
}

impl Deref for Parcel {
    type Target = Served;

    #[inline]
    fn deref(&self) -> &Served {
        self.0.as_deref().and_then(Option::as_ref).expect("it is full until the drop")
    }
}

impl DerefMut for Parcel {
    #[inline]
    fn deref_mut(&mut self) -> &mut Served {
        self.0.as_deref_mut().and_then(Option::as_mut).expect("it is full until the drop")
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        let Some(mut shell) = self.0.take() else { return };
        // First, since this can run a waker, and that may drop another call.
        *shell = None;
        let _ = EMPTIED.try_with(|emptied| {
            let mut emptied = emptied.borrow_mut();
            if emptied.len() < MOST_UNREAD {
                emptied.push(shell);
            }
        });
    }
}
