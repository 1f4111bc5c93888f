//! Who drives an endpoint.
//!
//! A thread that waits alone drives the endpoint itself, so that no second thread has to be woken
//! for its message. Other waits are passengers, which the driver wakes. A thread in the background
//! drives for passengers that have no driver, and when nobody has waited for a moment, since
//! peers need answers while Python is busy elsewhere. It never takes the GIL.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::Duration;

use sidelane::Result;
use sidelane::handle::Driver;

use super::sleeper::Sleeper;
use crate::lock;

/// The background takes over one to two of these after a wait has ended. Until then a thread that
/// comes back to wait need not wake it.
const NAP: Duration = Duration::from_millis(1);

pub struct Seats {
    pub driver: Driver,
    background: Arc<Sleeper>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    driving: Driving,
    passengers: usize,
    /// A waiting thread has begun or ceased to drive since the background last looked.
    has_changed: bool,
    /// The background sleeps until the driving thread's wait ends.
    is_background_parked: bool,
    is_closed: bool,
}

#[derive(Default)]
enum Driving {
    #[default]
    Nobody,
    Background,
    Thread(Arc<Sleeper>),
}

/// What a wait does. It must be [given back](Seats::leave).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Seat {
    Driver,
    Passenger,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Duty {
    Drive,
    Nap,
    Park,
}

impl Seats {
    pub fn new(driver: Driver) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { driver, background: Sleeper::new()?, state: Mutex::default() }))
    }

    /// `thread` is `None` for a wait that cannot drive.
    pub fn take(&self, thread: Option<&Arc<Sleeper>>) -> Seat {
        let mut state = lock(&self.state);
        let is_alone = state.passengers == 0 && !matches!(state.driving, Driving::Thread(_));
        if let Some(thread) = thread.filter(|_| is_alone) {
            let before = std::mem::replace(&mut state.driving, Driving::Thread(thread.clone()));
            state.has_changed = true;
            if matches!(before, Driving::Background) {
                self.background.wake_by_ref();
            }
            return Seat::Driver;
        }
        state.passengers += 1;
        if matches!(state.driving, Driving::Nobody) {
            state.driving = Driving::Background;
            self.background.wake_by_ref();
        }
        Seat::Passenger
    }

    pub fn leave(&self, seat: Seat) {
        let mut state = lock(&self.state);
        if seat == Seat::Passenger {
            state.passengers -= 1;
            return;
        }
        let has_passengers = state.passengers > 0;
        state.driving = if has_passengers { Driving::Background } else { Driving::Nobody };
        state.has_changed = true;
        if std::mem::take(&mut state.is_background_parked) || has_passengers {
            self.background.wake_by_ref();
        }
    }

    /// Has the background close the endpoint, and end.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.background.wake_by_ref();
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    pub fn run_background(&self) {
        let mut last = Duty::Nap;
        while let Some(duty) = self.next_duty(last) {
            last = duty;
            let (descriptor, timeout) = match duty {
                Duty::Drive => {
                    self.driver.turn();
                    if !self.driver.prepare_sleep() {
                        continue;
                    }
                    (Some(self.driver.as_fd()), None)
                }
                Duty::Nap => (None, Some(NAP)),
                Duty::Park => (None, None),
            };
            let _ = self.background.sleep(descriptor, timeout);
        }
        self.driver.close();
    }

    fn next_duty(&self, last: Duty) -> Option<Duty> {
        self.background.take_wake();
        let mut state = lock(&self.state);
        if let (Duty::Drive, Driving::Thread(successor)) = (last, &state.driving) {
            // The background's last turn may have undone its preparation for sleep.
            successor.wake_by_ref();
        }
        let has_changed = std::mem::take(&mut state.has_changed);
        let duty = match state.driving {
            Driving::Background => Duty::Drive,
            _ if has_changed => Duty::Nap,
            Driving::Thread(_) => Duty::Park,
            Driving::Nobody => {
                state.driving = Driving::Background;
                Duty::Drive
            }
        };
        state.is_background_parked = duty == Duty::Park;
        (!state.is_closed).then_some(duty)
    }
}
