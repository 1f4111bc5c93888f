//! Typed calls on an endpoint.

use std::time::Duration;

use super::codec::encoder;
use super::{Codec, Method, StreamMethod};
use crate::connection::Encoded;
use crate::{CallId, ConnId, Endpoint, Responder, Result};

/// Typed methods.
impl Endpoint {
    /// As [`call`](Self::call), with a request that is encoded in place.
    /// [`Method::decode_response`] reads the response.
    ///
    /// # Errors
    ///
    /// As [`call`](Self::call), and [`Error::Invalid`](crate::Error::Invalid) if the request cannot
    /// be encoded.
    #[inline(always)]
    pub fn call_typed<Request, Response, C: Codec<Request>>(
        &mut self,
        conn: ConnId,
        method: Method<Request, Response, C>,
        request: &Request,
        timeout: Duration,
        token: u64,
    ) -> Result<CallId> {
        let (max_len, encode) = encoder::<C, _>(request)?;
        self.call_with(conn, method.number, max_len, encode, timeout, token)
    }

    /// As [`respond`](Self::respond), with a response that is encoded in place.
    ///
    /// # Errors
    ///
    /// As [`respond`](Self::respond), and [`Error::Invalid`](crate::Error::Invalid) if the response
    /// cannot be encoded.
    #[inline(always)]
    pub fn respond_typed<Request, Response, C: Codec<Response>>(
        &mut self,
        to: Responder,
        _method: impl Into<Method<Request, Response, C>>,
        response: &Response,
    ) -> Result<()> {
        let (max_len, encode) = encoder::<C, _>(response)?;
        self.respond_with(to, max_len, encode)
    }

    /// As [`stream`](Self::stream), with a request that is encoded in place.
    ///
    /// # Errors
    ///
    /// As [`stream`](Self::stream) and [`call_typed`](Self::call_typed).
    pub fn stream_typed<Request, ServerItem, ClientItem, Response, C: Codec<Request>>(
        &mut self,
        conn: ConnId,
        method: StreamMethod<Request, ServerItem, ClientItem, Response, C>,
        request: &Request,
        timeout: Duration,
        token: u64,
    ) -> Result<CallId> {
        let (max_len, encode) = encoder::<C, _>(request)?;
        let request = (conn, method.number(), Encoded(max_len, encode));
        Ok(self.calls.stream(&mut self.connections, request, timeout, token)?)
    }

    /// As [`send_item`](Self::send_item), for the caller of a typed method.
    ///
    /// # Errors
    ///
    /// As [`send_item`](Self::send_item), also if the item cannot be encoded.
    pub fn send_client_item<Request, ServerItem, ClientItem, Response, C: Codec<ClientItem>>(
        &mut self,
        call: CallId,
        _method: StreamMethod<Request, ServerItem, ClientItem, Response, C>,
        item: &ClientItem,
    ) -> Result<()> {
        let (max_len, encode) = encoder::<C, _>(item)?;
        self.send_item_with(call, max_len, encode)
    }

    /// As [`send_item`](Self::send_item), for the server of a typed method.
    ///
    /// # Errors
    ///
    /// As [`send_client_item`](Self::send_client_item).
    pub fn send_server_item<Request, ServerItem, ClientItem, Response, C: Codec<ServerItem>>(
        &mut self,
        to: Responder,
        _method: StreamMethod<Request, ServerItem, ClientItem, Response, C>,
        item: &ServerItem,
    ) -> Result<()> {
        let (max_len, encode) = encoder::<C, _>(item)?;
        self.send_item_with(to, max_len, encode)
    }
}
