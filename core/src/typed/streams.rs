//! The two ends of a typed streamed call on handles.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::Stream;
use futures_util::stream::try_unfold;

use super::codec::{decode_on_client, decode_on_server, encoder};
use super::{Bincode, Codec, Failure};
use crate::handle::{Call, CallStream};
use crate::{CallError, Result};

/// The caller's end, from [`Connection::stream_typed`](crate::handle::Connection::stream_typed).
/// Dropping it cancels the call. One task can send while another receives.
#[derive(derive_more::Debug)]
#[debug("ClientStream({name:?})")]
pub struct ClientStream<ServerItem, ClientItem = (), Response = (), C = Bincode> {
    name: &'static str,
    stream: CallStream,
    items: PhantomData<fn(ClientItem) -> ServerItem>,
    response: PhantomData<fn(C) -> Response>,
}

impl<ServerItem, ClientItem, Response, C> ClientStream<ServerItem, ClientItem, Response, C> {
    pub(super) fn new(name: &'static str, stream: CallStream) -> Self {
        Self { name, stream, items: PhantomData, response: PhantomData }
    }

    /// As [`CallStream::send`].
    ///
    /// # Errors
    ///
    /// As there, and [`Error::Invalid`](crate::Error::Invalid) if the item cannot be encoded.
    pub async fn send(&self, item: &ClientItem) -> Result<()>
    where
        C: Codec<ClientItem>,
    {
        let (max_len, encode) = encoder::<C, _>(item)?;
        self.stream.send_with(max_len, encode).await
    }

    /// As [`CallStream::finish`].
    pub fn finish(&self) {
        self.stream.finish();
    }

    /// The server's next item, or `None` once it has responded.
    ///
    /// # Errors
    ///
    /// As [`CallStream::recv`], and [`Cause::Undecodable`](crate::Cause::Undecodable).
    pub async fn recv(&self) -> Result<Option<ServerItem>, CallError>
    where
        C: Codec<ServerItem>,
    {
        self.stream.recv().await?.map(|item| decode_on_client::<C, _>(self.name, &item)).transpose()
    }

    /// The server's items as a [`Stream`], which ends after the last or after an error.
    pub fn into_items(self) -> impl Stream<Item = Result<ServerItem, CallError>>
    where
        C: Codec<ServerItem>,
    {
        try_unfold(self, |this| async { Ok(this.recv().await?.map(|item| (item, this))) })
    }

    /// [Finishes](Self::finish), passes over the items that are left, and gives the response.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub async fn response(self) -> Result<Response, CallError>
    where
        C: Codec<Response>,
    {
        self.finish();
        while self.stream.recv().await?.is_some() {}
        decode_on_client::<C, _>(self.name, &self.stream.response().await?)
    }
}

/// The server's end, which a handler of [`Server::stream`](super::Server::stream) gets.
#[derive(derive_more::Debug)]
#[debug("ServerStream({name:?})")]
pub struct ServerStream<ServerItem, ClientItem = (), C = Bincode> {
    name: &'static str,
    call: Arc<Call>,
    items: PhantomData<fn(ServerItem, C) -> ClientItem>,
}

impl<ServerItem, ClientItem, C> ServerStream<ServerItem, ClientItem, C> {
    pub(super) fn new(name: &'static str, call: Arc<Call>) -> Self {
        Self { name, call, items: PhantomData }
    }

    /// As [`Call::send`].
    ///
    /// # Errors
    ///
    /// As there, and if the item cannot be encoded.
    pub async fn send(&self, item: &ServerItem) -> Result<(), Failure>
    where
        C: Codec<ServerItem>,
    {
        let (max_len, encode) = encoder::<C, _>(item)?;
        Ok(self.call.send_with(max_len, encode).await?)
    }

    /// The caller's next item, or `None` once it has finished.
    ///
    /// # Errors
    ///
    /// As [`Call::recv`], and [`CallError::UNDECODABLE`].
    pub async fn recv(&self) -> Result<Option<ClientItem>, Failure>
    where
        C: Codec<ClientItem>,
    {
        self.call.recv().await?.map(|item| decode_on_server::<C, _>(self.name, &item)).transpose()
    }
}
