//! Making typed calls on a handle.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tower_service::Service;

use super::codec::encoder;
use super::{Bincode, ClientStream, Codec, Method, StreamMethod};
use crate::handle::Connection;
use crate::{CallError, Cause, Error};

/// Typed methods.
impl Connection {
    /// As [`call`](Self::call), with a request that is encoded in place and a response that is decoded.
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call), and [`Cause::Undecodable`].
    pub async fn call_typed<Request, Response, C: Codec<Request> + Codec<Response>>(
        &self,
        method: Method<Request, Response, C>,
        request: &Request,
        timeout: Duration,
    ) -> Result<Response, CallError> {
        let (max_len, encode) = encoder::<C, _>(request).map_err(|error| self.never_sent(error))?;
        let response = self.call_with(method.number, max_len, encode, timeout).await?;
        method.decode_response(&response).map_err(|error| self.count_failure(error))
    }

    /// As [`stream`](Self::stream), with a request and items that are encoded in place.
    ///
    /// # Errors
    ///
    /// As [`stream`](Self::stream).
    pub async fn stream_typed<Request, ServerItem, ClientItem, Response, C: Codec<Request>>(
        &self,
        method: StreamMethod<Request, ServerItem, ClientItem, Response, C>,
        request: &Request,
        timeout: Duration,
    ) -> Result<ClientStream<ServerItem, ClientItem, Response, C>, CallError> {
        let (max_len, encode) = encoder::<C, _>(request).map_err(|error| self.never_sent(error))?;
        let stream = self.stream_with(method.number(), max_len, encode, timeout).await?;
        Ok(ClientStream::new(method.name(), stream))
    }

    fn never_sent(&self, error: Error) -> CallError {
        self.count_failure(CallError::NeverSent(Cause::Refused(Box::new(error))))
    }
}

/// One method of one connection, as a tower [`Service`].
///
/// It is always ready: a call waits for room within its timeout. Dropping a call's future cancels it.
#[derive(derive_more::Debug)]
#[debug("Client({connection:?}, {method:?})")]
pub struct Client<Request, Response, C = Bincode> {
    connection: Connection,
    method: Method<Request, Response, C>,
    timeout: Duration,
}

impl<Request, Response, C> Client<Request, Response, C> {
    /// Each call has `timeout`.
    pub fn new(
        connection: Connection,
        method: Method<Request, Response, C>,
        timeout: Duration,
    ) -> Self {
        Self { connection, method, timeout }
    }
}

impl<Request, Response, C> Clone for Client<Request, Response, C> {
    fn clone(&self) -> Self {
        Self::new(self.connection.clone(), self.method, self.timeout)
    }
}

impl<Request, Response, C> Service<Request> for Client<Request, Response, C>
where
    Request: Send + Sync + 'static,
    Response: 'static,
    C: Codec<Request> + Codec<Response>,
{
    type Response = Response;
    type Error = CallError;
    type Future = Pin<Box<dyn Future<Output = Result<Response, CallError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let Self { connection, method, timeout } = self.clone();
        Box::pin(async move { connection.call_typed(method, &request, timeout).await })
    }
}
