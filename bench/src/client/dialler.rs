//! Opening a run's connections, a few at a time.

use sidelane::{ConnectOptions, Context, Hello};

use super::lanes::Lanes;
use crate::payload::Target;
use crate::protocol::Purpose;
use crate::{Mode, Op, Workload};

/// Few enough that the last of them is answered well within the timeouts, even on a slow host.
const MAX_PENDING: usize = 16;

pub(super) struct Dialler {
    address: String,
    idle_connections: usize,
    total: usize,
    most_pending: usize,
    begun: usize,
    pub(super) connected: usize,
}

impl Dialler {
    pub(super) fn new(address: String, workload: &Workload, pending_requests: usize) -> Self {
        Self {
            address,
            idle_connections: workload.idle_connections,
            total: workload.total_connections(),
            most_pending: pending_requests.min(MAX_PENDING),
            begun: 0,
            connected: 0,
        }
    }

    pub(super) fn address(&self) -> String {
        self.address.clone()
    }

    pub(super) fn is_done(&self) -> bool {
        self.connected == self.total
    }

    /// Begins as many more as may be pending, the idle ones first.
    pub(super) fn dial(&mut self, cx: &mut Context<'_>, lanes: &mut Lanes) -> sidelane::Result<()> {
        while self.begun < self.total.min(self.connected + self.most_pending) {
            let (terms, is_idle) = (lanes.terms, self.begun < self.idle_connections);
            let purpose = if is_idle { Purpose::Silence } else { Purpose::Traffic(terms) };
            let target = (!is_idle && (terms.op, terms.mode) == (Op::Write, Mode::Latency))
                .then(|| Target::new(lanes.pattern, terms.slots))
                .transpose()?;
            let hello = Hello::new().data(&purpose.encode());
            let hello = target.iter().fold(hello, |hello, target| hello.window(&target.window));
            let conn = cx.connect_with(&self.address, &ConnectOptions::new().hello(hello))?;
            if !is_idle {
                lanes.add(conn, target);
            }
            self.begun += 1;
        }
        Ok(())
    }
}
