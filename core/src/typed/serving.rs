//! Accepting clients, and starting their calls.

use std::sync::Arc;

use super::server::ServedMethod;
use super::tasks::Tasks;
use super::waiting::Waiting;
use super::{Failure, Server};
use crate::handle::{Acceptor, Call, Connection};
use crate::{Error, Result};

impl<State: Send + Sync + 'static> Server<State> {
    /// Serves every client of `acceptor`, until its handle has [drained](crate::handle::Handle::drain).
    /// Dropping the future stops all handlers at once.
    ///
    /// Within a Tokio runtime, and with the feature `tokio`, each call is a task of its own: on a
    /// single thread, from when it first waits. On any other executor, calls take turns within this future.
    ///
    /// # Errors
    ///
    /// As [`Acceptor::accept`], but for [`Error::Closed`].
    pub async fn serve(self, acceptor: Acceptor) -> Result<()> {
        let (server, mut connections) = (Arc::new(self), Tasks::default());
        loop {
            let (connection, server) = match connections.during(acceptor.accept()).await {
                Ok(connection) => (connection, server.clone()),
                Err(Error::Closed) => break,
                Err(error) => return Err(error),
            };
            connections.start(Box::pin(async move { server.serve_connection(connection).await }));
        }
        connections.finish().await;
        Ok(())
    }

    /// Serves one connection until it has ended, as [`serve`](Self::serve) does. This is for a server that
    /// [looks at its clients](Acceptor::request) first, and for a client that is called back.
    pub async fn serve_connection(&self, connection: Connection) {
        // Streams may last, so they are counted apart, and never keep a plain call waiting.
        let (mut calls, mut streams) = (Tasks::default(), Tasks::default());
        let mut waiting = Waiting::default();
        loop {
            // Calls that never wait must not keep the thread from other tasks.
            #[cfg(feature = "tokio")]
            crate::handle::share_thread().await;
            let next = waiting.next_to_start(&connection, &mut calls, self.max_calls);
            let Some(call) = streams.during(next).await else { break };
            match self.route_for(&call) {
                Ok(route) => {
                    let tasks = if route.is_streamed { &mut streams } else { &mut calls };
                    tasks.start((route.start)(call, connection.clone(), self.state.clone()));
                }
                Err(failure) => call.fail(failure.code, &failure.message),
            }
        }
        drop(waiting);
        streams.during(calls.finish()).await;
        streams.finish().await;
    }

    fn route_for(&self, call: &Call) -> Result<&ServedMethod<State>, Failure> {
        match self.routes.get(&call.method()) {
            Some(route) if route.is_streamed == call.is_streamed() => Ok(route),
            Some(route) => Err(Failure::wrong_kind(route.name, route.is_streamed)),
            None => Err(Failure::unknown_method(call.method())),
        }
    }
}
