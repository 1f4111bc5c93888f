//! A server's methods, and the life of one call.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use tower_service::Service;

use super::codec::{decode_on_server, encoder};
use super::method::collide;
use super::{BoxError, Codec, Context, Failure, Method, ServerStream, StreamMethod};
use crate::base::lock;
use crate::handle::{Call, Connection};

/// Serves typed methods on a [handle](crate::handle).
///
/// It accepts every client, and runs calls concurrently. It skips a call that has expired, and drops
/// the handler of one that is cancelled or expires, at its next `await`.
#[derive(derive_more::Debug)]
#[debug("Server({:?})", routes.values().map(|route| route.name).collect::<Vec<_>>())]
pub struct Server<State = ()> {
    pub(super) routes: BTreeMap<u32, ServedMethod<State>>,
    pub(super) state: Arc<State>,
    pub(super) max_calls: usize,
}

pub(super) struct ServedMethod<State> {
    pub(super) name: &'static str,
    pub(super) is_streamed: bool,
    pub(super) start: Box<Start<State>>,
}

/// Gives the work of answering a call.
type Start<State> = dyn Fn(Call, Connection, Arc<State>) -> BoxFuture<'static, ()> + Send + Sync;

impl Server {
    /// One with no methods yet.
    pub fn new() -> Self {
        Self::with_state(())
    }
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}

impl<State: Send + Sync + 'static> Server<State> {
    /// One whose handlers share `state`, through [`Context::state`].
    pub fn with_state(state: State) -> Self {
        Self { routes: BTreeMap::new(), state: Arc::new(state), max_calls: 256 }
    }

    /// How many plain calls of each connection run at once, by default 256. Further ones wait their
    /// turn, within the connection's allowance of the pool. Streamed calls have `connection.streams` as their limit.
    ///
    /// # Panics
    ///
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn max_calls(self, max_calls: usize) -> Self {
        assert!(max_calls > 0, "with max_calls(0) no call would ever run; give at least 1");
        Self { max_calls, ..self }
    }

    /// Answers the calls of `method` with what `handler` returns.
    ///
    /// # Panics
    ///
    /// If the server has a method with the same number.
    #[must_use]
    #[track_caller]
    pub fn method<Request, Response, C, Answer>(
        self,
        method: Method<Request, Response, C>,
        handler: impl Fn(Request, Context<State>) -> Answer + Send + Sync + 'static,
    ) -> Self
    where
        Request: Send + 'static,
        Response: Send + Sync + 'static,
        C: Codec<Request> + Codec<Response>,
        Answer: Future<Output = Result<Response, Failure>> + Send + 'static,
    {
        let Method { name, number, .. } = method;
        let handler = Arc::new(handler);
        let start = move |mut call: Call, connection, state| {
            // Boxed, since each future around it would have room for it once more.
            let body = Box::new(call.take_body());
            let (handler, call) = (handler.clone(), Arc::new(call));
            let context = Context { call: call.clone(), connection, state };
            let work = async move {
                let request = decode_on_server::<C, Request>(name, &body)?;
                // The bytes stay charged to the connection meanwhile, so that its allowance also
                // bounds what its decoded requests take of the heap.
                let response = handler(request, context).await;
                drop(body);
                response
            };
            answer::<C, _>(name, call, work).boxed()
        };
        self.route(number, ServedMethod { name, is_streamed: false, start: Box::new(start) })
    }

    /// Serves the streamed calls of `method`. What `handler` returns is the call's status.
    ///
    /// A stream with no end of its own should end at [`Context::draining`].
    ///
    /// # Panics
    ///
    /// As [`method`](Self::method).
    #[must_use]
    #[track_caller]
    pub fn stream<Request, ServerItem, ClientItem, Response, C, Answer, H>(
        self,
        method: StreamMethod<Request, ServerItem, ClientItem, Response, C>,
        handler: H,
    ) -> Self
    where
        Request: Send + 'static,
        ServerItem: 'static,
        ClientItem: 'static,
        Response: Send + Sync + 'static,
        C: Codec<Request> + Codec<Response>,
        H: Fn(Request, ServerStream<ServerItem, ClientItem, C>, Context<State>) -> Answer,
        H: Send + Sync + 'static,
        Answer: Future<Output = Result<Response, Failure>> + Send + 'static,
    {
        let (name, handler) = (method.name(), Arc::new(handler));
        let start = move |mut call: Call, connection, state| {
            let (handler, body, call) = (handler.clone(), call.take_body(), Arc::new(call));
            let context = Context { call: call.clone(), connection, state };
            let stream = ServerStream::new(name, call.clone());
            let work = async move {
                let request = decode_on_server::<C, Request>(name, &body)?;
                // Kept, it could hold back the very items that the handler waits for.
                drop(body);
                handler(request, stream, context).await
            };
            answer::<C, _>(name, call, work).boxed()
        };
        self.route(
            method.number(),
            ServedMethod { name, is_streamed: true, start: Box::new(start) },
        )
    }

    /// Answers the calls of `method` with a tower [`Service`]. Each call waits until a clone of it
    /// is ready. Its errors become [`Failure`]s.
    ///
    /// # Panics
    ///
    /// As [`method`](Self::method).
    #[must_use]
    #[track_caller]
    pub fn service<Request, Response, C, S>(
        self,
        method: Method<Request, Response, C>,
        service: S,
    ) -> Self
    where
        Request: Send + 'static,
        Response: Send + Sync + 'static,
        C: Codec<Request> + Codec<Response>,
        S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
        S: Clone + Send + 'static,
    {
        // Boxed services are not `Sync`.
        let service = Mutex::new(service);
        self.method(method, move |request, _| {
            let mut service = lock(&service).clone();
            async move {
                let failure = |error: S::Error| Failure::from(error.into());
                poll_fn(|cx| service.poll_ready(cx).map_err(failure)).await?;
                service.call(request).await.map_err(failure)
            }
        })
    }

    #[track_caller]
    fn route(mut self, number: u32, route: ServedMethod<State>) -> Self {
        let name = route.name;
        if let Some(earlier) = self.routes.insert(number, route) {
            collide(earlier.name, name, number);
        }
        self
    }
}

/// Answers a call with what `work` comes to, unless the caller gives up first.
async fn answer<C: Codec<Response>, Response>(
    name: &str,
    call: Arc<Call>,
    work: impl Future<Output = Result<Response, Failure>>,
) {
    if call.is_expired() {
        return;
    }
    let respond = async {
        let response = work.await?;
        let (max_len, encode) = encoder::<C, _>(&response)?;
        Ok::<(), Failure>(call.respond_with(max_len, encode).await?)
    };
    let respond = pin!(AssertUnwindSafe(respond).catch_unwind());
    let failure = match select(respond, pin!(call.cancelled())).await {
        Either::Left((Ok(Ok(())), _)) | Either::Right(_) => return,
        Either::Left((Ok(Err(failure)), _)) => failure,
        Either::Left((Err(_), _)) => Failure::panicked(name),
    };
    call.fail(failure.code, &failure.message);
}
