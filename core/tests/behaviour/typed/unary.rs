//! Calls with one request and one response.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use sidelane::typed::{BoxError, Codec, Failure, Method, Server};
use sidelane::{CallError, Cause, Error};
use tokio::sync::{Barrier, mpsc};
use tokio::task::JoinSet;

use super::*;

tests! {
    ALL: values_of_every_size_cross,
        a_bad_call_fails_alone,
        prost_plugs_in,
        calls_run_side_by_side_and_a_dropped_one_stops;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Document {
    title: String,
    tags: BTreeMap<String, Option<i64>>,
    content: Vec<u8>,
}

const ECHO: Method<String, String> = Method::new("echo");

fn values_of_every_size_cross(net: &Net) {
    const SWAP: Method<Document, Option<Document>> = Method::new("swap");
    run(async {
        let server = Server::with_state(Mutex::new(None))
            .method(SWAP, async |new, call| Ok(call.state().lock().unwrap().replace(new)));
        let (connection, mut stored) = (serve(net, server).await, None);
        for len in [0, 100, 1000, 5000, 100 * KIB, 300 * KIB, 1] {
            let tags = [("len".into(), Some(-(len as i64))), ("ö".into(), None)].into();
            let document = Document { title: len.to_string(), tags, content: payload(len, len) };
            let previous = connection.call_typed(SWAP, &document, DEADLINE).await.unwrap();
            assert!(previous == stored.replace(document));
        }
    });
}

/// serde cannot tell the length of a flattened map.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Unencodable {
    #[serde(flatten)]
    rest: BTreeMap<String, u8>,
}

fn a_bad_call_fails_alone(net: &Net) {
    const REFUSE: Method<(), ()> = Method::new("refuse");
    const PANIC: Method<(), ()> = Method::new("panic");
    const FLAT: Method<(), Unencodable> = Method::new("flat");
    run(async {
        let server = Server::new()
            .method(ECHO, async |text, _| Ok(text))
            .method(REFUSE, async |(), _| Err(Failure::new(404, "no such order")))
            .method(PANIC, async |(), _| std::panic::resume_unwind(Box::new("quietly")))
            .method(FLAT, async |(), _| Ok(Unencodable::default()));
        let connection = serve(net, server).await;
        let call = async |method| connection.call_typed(method, &(), DEADLINE).await;

        assert_failed(call(REFUSE).await, 404, "no such order");
        assert_failed(call(PANIC).await, CallError::PANICKED, "panic: the handler panicked");
        assert_failed(call(Method::new("absent")).await, CallError::UNKNOWN_METHOD, "no method");
        let not_text = connection.call(ECHO.number(), b"short", DEADLINE).await;
        assert_failed(not_text, CallError::UNDECODABLE, "echo: the bytes do not decode as");
        let flat = connection.call_typed(FLAT, &(), DEADLINE).await;
        assert_failed(flat, CallError::INTERNAL, "cannot be encoded");

        let mistaken = Method::<String, bool>::new("echo");
        let response = connection.call_typed(mistaken, &"two".into(), DEADLINE).await;
        assert!(matches!(response, Err(CallError::OutcomeUnknown(Cause::Undecodable(_)))));
        let flat = Method::<Unencodable, ()>::new("echo");
        let request = connection.call_typed(flat, &Unencodable::default(), DEADLINE).await;
        assert!(matches!(request, Err(CallError::NeverSent(Cause::Refused(error)))
            if matches!(*error, Error::Invalid(_))));

        assert_eq!(connection.call_typed(ECHO, &"well".into(), DEADLINE).await.unwrap(), "well");
    });
}

struct Prost;

impl<T: prost::Message + Default> Codec<T> for Prost {
    fn max_len(value: &T) -> Result<usize, BoxError> {
        Ok(value.encoded_len())
    }

    fn encode(value: &T, mut space: &mut [u8]) -> usize {
        let room = space.len();
        value.encode_raw(&mut space);
        room - space.len()
    }

    fn decode(bytes: &[u8]) -> Result<T, BoxError> {
        Ok(T::decode(bytes)?)
    }
}

#[derive(PartialEq, prost::Message)]
struct Greeting {
    #[prost(string, tag = "1")]
    name: String,
}

fn prost_plugs_in(net: &Net) {
    const GREET: Method<Greeting, Greeting, Prost> = Method::new("greet").with_number(7);
    run(async {
        let greet = async |to: Greeting, _| Ok(Greeting { name: format!("dear {}", to.name) });
        let connection = serve(net, Server::new().method(GREET, greet)).await;
        let response = connection.call_typed(GREET, &Greeting { name: "x".into() }, DEADLINE).await;
        assert_eq!(response.unwrap().name, "dear x");
        // The bytes are plain protobuf.
        assert_eq!(*connection.call(7, b"\x0a\x01y", DEADLINE).await.unwrap(), *b"\x0a\x06dear y");
        assert_failed(connection.call(7, b"\x0a\x09", DEADLINE).await, CallError::UNDECODABLE, "");
    });
}

fn calls_run_side_by_side_and_a_dropped_one_stops(net: &Net) {
    const MEET: Method<u32, u32> = Method::new("meet");
    const HANG: Method<(), ()> = Method::new("hang");
    run(async {
        let (started, mut starts) = mpsc::unbounded_channel();
        let server = Server::with_state((Barrier::new(50), started))
            .method(MEET, async |n, call| {
                call.state().0.wait().await;
                Ok(n)
            })
            .method(HANG, async |(), call| {
                let (_working, stopped) = mpsc::channel::<()>(1);
                call.state().1.send(stopped).unwrap();
                std::future::pending().await
            });
        let (connection, mut calls) = (serve(net, server).await, JoinSet::new());
        for n in 0..50 {
            let connection = connection.clone();
            calls.spawn(async move { connection.call_typed(MEET, &n, DEADLINE).await == Ok(n) });
        }
        assert_eq!(calls.join_all().await, [true; 50]);

        let mut stopped = tokio::select! {
            outcome = connection.call_typed(HANG, &(), 10 * DEADLINE) => panic!("{outcome:?}"),
            stopped = starts.recv() => stopped.unwrap(),
        };
        assert_eq!(stopped.recv().await, None);
    });
}
