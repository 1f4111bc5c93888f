//! Declaring streamed methods.

use std::marker::PhantomData;

use super::codec::{decode_on_client, decode_on_server};
use super::{Bincode, Codec, Failure, Method};
use crate::CallError;

/// A [streamed call](crate::Endpoint::stream)'s name and types: its request, the items that each side
/// sends, and the response that ends it.
///
/// ```
/// # use sidelane::typed::StreamMethod;
/// const WATCH: StreamMethod<String, u64> = StreamMethod::new("shop.watch");
/// const UPLOAD: StreamMethod<String, (), Vec<u8>, u64> = StreamMethod::new("files.upload");
/// const CHAT: StreamMethod<(), String, String> = StreamMethod::new("rooms.chat");
/// ```
#[derive(derive_more::Debug)]
#[debug("StreamMethod({:?})", call.name)]
pub struct StreamMethod<Request, ServerItem, ClientItem = (), Response = (), C = Bincode> {
    call: Method<Request, Response, C>,
    items: PhantomData<fn(ClientItem) -> ServerItem>,
}

impl<Request, ServerItem, ClientItem, Response, C>
    StreamMethod<Request, ServerItem, ClientItem, Response, C>
{
    /// As [`Method::new`].
    pub const fn new(name: &'static str) -> Self {
        Self { call: Method::new(name), items: PhantomData }
    }

    /// As [`Method::with_number`].
    #[must_use]
    pub const fn with_number(self, number: u32) -> Self {
        Self { call: self.call.with_number(number), ..self }
    }

    /// The name that it was declared with.
    pub const fn name(self) -> &'static str {
        self.call.name
    }

    /// The number that travels.
    pub const fn number(self) -> u32 {
        self.call.number
    }

    /// Decodes the item of an [`Event::ResponseItem`](crate::Event::ResponseItem).
    ///
    /// # Errors
    ///
    /// [`Cause::Undecodable`](crate::Cause::Undecodable).
    pub fn decode_server_item(self, bytes: &[u8]) -> Result<ServerItem, CallError>
    where
        C: Codec<ServerItem>,
    {
        decode_on_client::<C, _>(self.name(), bytes)
    }

    /// Decodes the item of an [`Event::CallItem`](crate::Event::CallItem).
    ///
    /// # Errors
    ///
    /// [`CallError::UNDECODABLE`], to fail the call with.
    pub fn decode_client_item(self, bytes: &[u8]) -> Result<ClientItem, Failure>
    where
        C: Codec<ClientItem>,
    {
        decode_on_server::<C, _>(self.name(), bytes)
    }

    /// As [`Method::decode_response`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn decode_response(self, bytes: &[u8]) -> Result<Response, CallError>
    where
        C: Codec<Response>,
    {
        self.call.decode_response(bytes)
    }
}

/// Its request and its response, for [`Dispatch::on`](super::Dispatch::on) and
/// [`respond_typed`](crate::Endpoint::respond_typed).
impl<Request, ServerItem, ClientItem, Response, C>
    From<StreamMethod<Request, ServerItem, ClientItem, Response, C>>
    for Method<Request, Response, C>
{
    fn from(method: StreamMethod<Request, ServerItem, ClientItem, Response, C>) -> Self {
        method.call
    }
}

impl<Request, ServerItem, ClientItem, Response, C> Clone
    for StreamMethod<Request, ServerItem, ClientItem, Response, C>
{
    fn clone(&self) -> Self {
        *self
    }
}

impl<Request, ServerItem, ClientItem, Response, C> Copy
    for StreamMethod<Request, ServerItem, ClientItem, Response, C>
{
}
