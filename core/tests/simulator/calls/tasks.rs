//! The three roles on handles.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;

use fastrand::Rng;
use futures_util::future::{Either, join, select};
use sidelane::handle::{Acceptor, Call, CallStream, Connection};
use sidelane::testing::Spawner;
use sidelane::{CallError, Cause, KeptMessage};

use super::record::{Answer, FAILED, Plan, Record};
use crate::ledger::BEAT;

/// What a service's tasks share.
#[derive(Clone)]
pub struct Tasks {
    pub record: Rc<Record>,
    pub spawner: Spawner,
    /// The calls that are being served or relayed.
    pub busy: Rc<Cell<usize>>,
}

impl Tasks {
    /// Runs `serve` for each call of each client.
    pub fn accept(&self, acceptor: Acceptor, serve: impl AsyncFn(Self, Call) + Clone + 'static) {
        let this = self.clone();
        self.spawner.spawn(async move {
            while let Ok(connection) = acceptor.accept().await {
                this.spawner.spawn(this.clone().take_calls(connection, serve.clone()));
            }
        });
    }

    async fn take_calls(self, from: Connection, serve: impl AsyncFn(Self, Call) + Clone + 'static) {
        while let Ok(Some(call)) = from.next_call().await {
            let (this, serve) = (self.clone(), serve.clone());
            self.busy.update(|busy| busy + 1);
            self.spawner.spawn(async move {
                serve(this.clone(), call).await;
                this.busy.update(|busy| busy - 1);
            });
        }
    }

    pub async fn serve(self, mut call: Call) {
        let plan = self.record.on_request(call.method(), &call, call.deadline());
        let request = Some(call.take_body()).filter(|_| !plan.is_streamed);
        let is_whole = self.exchange_items(&call, plan).await.is_ok();
        let _ = match (plan.answer, request) {
            (Answer::Response, Some(request)) => call.respond_buf(request).await,
            (Answer::Response, None) if is_whole => call.respond(self.record.request(plan)).await,
            (Answer::Failure, _) if is_whole => return call.fail(FAILED, ""),
            (_, request) => {
                drop(request);
                return call.cancelled().await;
            }
        };
        // Unless it has been answered.
        call.fail(CallError::OVERLOADED, "");
    }

    async fn exchange_items(&self, call: &Call, plan: Plan) -> sidelane::Result<()> {
        for number in (0..plan.server_items).filter(|_| !plan.echoes) {
            call.send(self.record.server_item(plan, number)).await?;
        }
        let mut received = 0;
        while let Some(item) = call.recv().await? {
            self.record.on_client_item(plan, &mut received, &item);
            if plan.echoes {
                call.send_buf(item).await?;
            }
        }
        assert_eq!(received, plan.client_items, "items were lost");
        Ok(())
    }

    pub async fn call(self, connection: Connection, mut random: Rng) {
        let plan = self.record.new_plan(&mut random, self.spawner.now());
        let is_dropped = !plan.is_undisturbed && random.u8(..8) == 0;
        let patience =
            self.spawner.sleep(BEAT * if is_dropped { random.u32(..5) } else { 1 << 20 });
        let (request, mut received) = (self.record.request(plan), 0);
        let call = async {
            if !plan.is_streamed {
                return connection.call(plan.method, request, plan.timeout).await;
            }
            let stream = connection.stream(plan.method, request, plan.timeout).await?;
            let read = self.read_items(&stream, plan, &mut received, &mut random);
            join(self.send_items(&stream, plan), read).await.1
        };
        let outcome = match select(pin!(call), pin!(patience)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => Err(CallError::OutcomeUnknown(Cause::Cancelled)),
        };
        self.record.on_end(plan, received, outcome.as_deref().map_err(CallError::clone));
    }

    async fn send_items(&self, stream: &CallStream, plan: Plan) -> sidelane::Result<()> {
        for number in 0..plan.client_items {
            stream.send(self.record.client_item(plan, number)).await?;
        }
        stream.finish();
        Ok(())
    }

    async fn read_items(
        &self,
        stream: &CallStream,
        plan: Plan,
        received: &mut u32,
        random: &mut Rng,
    ) -> Result<KeptMessage, CallError> {
        while let Some(item) = stream.recv().await? {
            self.record.on_server_item(plan, received, &item);
            drop(item);
            if random.u8(..30) == 0 {
                self.spawner.sleep(BEAT * random.u32(..10)).await;
            }
        }
        stream.response().await
    }
}
