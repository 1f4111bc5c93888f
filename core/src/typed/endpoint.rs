//! Typed calls on an endpoint.

use std::time::Duration;

use super::codec::encoder;
use super::{Codec, Method};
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
}
