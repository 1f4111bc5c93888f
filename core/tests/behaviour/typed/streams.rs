//! Streamed methods.

use futures_util::TryStreamExt;
use sidelane::Cause;
use sidelane::typed::{Method, Server, StreamMethod};

use super::*;

tests! {
    ALL: items_cross_in_either_direction_or_both,
        a_wrong_declaration_fails_its_call_alone,
        an_endless_stream_takes_no_plain_calls_place_and_ends_with_a_drain;
}

const COUNT: StreamMethod<u32, u32> = StreamMethod::new("count");
const SUM: StreamMethod<u64, (), Vec<u64>, u64> = StreamMethod::new("sum");
const SHOUT: StreamMethod<(), String, String> = StreamMethod::new("shout");
const WAIT: StreamMethod<(), (), (), bool> = StreamMethod::new("wait");
const STOP: Method<(), ()> = Method::new("stop");

fn server() -> Server {
    Server::new()
        .max_calls(1)
        .stream(COUNT, async |end, stream, _| {
            for number in 0..end {
                stream.send(&number).await?;
            }
            Ok(())
        })
        .stream(SUM, async |mut sum, stream, _| {
            while let Some(numbers) = stream.recv().await? {
                sum += numbers.iter().sum::<u64>();
            }
            Ok(sum)
        })
        .stream(SHOUT, async |(), stream, _| {
            while let Some(line) = stream.recv().await? {
                stream.send(&line.to_uppercase()).await?;
            }
            Ok(())
        })
        .stream(WAIT, async |(), _, call| {
            call.draining().await;
            Ok(true)
        })
        .method(STOP, async |(), call| {
            let handle = call.connection().handle().clone();
            tokio::spawn(async move { handle.drain(DEADLINE).await });
            Ok(())
        })
}

fn items_cross_in_either_direction_or_both(net: &Net) {
    run(async {
        let connection = serve(net, server()).await;
        let numbers = connection.stream_typed(COUNT, &300, DEADLINE).await.unwrap();
        assert_eq!(numbers.into_items().try_collect().await, Ok(Vec::from_iter(0..300)));
        let unread = connection.stream_typed(COUNT, &300, DEADLINE).await.unwrap();
        assert_eq!(unread.response().await, Ok(()));

        let upload = connection.stream_typed(SUM, &5, DEADLINE).await.unwrap();
        for len in [0, 10, 10_000] {
            upload.send(&vec![2; len]).await.unwrap();
        }
        assert_eq!(upload.response().await, Ok(20_025));

        let talk = connection.stream_typed(SHOUT, &(), DEADLINE).await.unwrap();
        talk.send(&"größer".into()).await.unwrap();
        assert_eq!(talk.recv().await, Ok(Some("GRÖSSER".into())));
        talk.finish();
        assert_eq!(talk.recv().await, Ok(None));
    });
}

fn a_wrong_declaration_fails_its_call_alone(net: &Net) {
    run(async {
        let connection = serve(net, server()).await;
        let talk = connection.stream_typed(SHOUT, &(), DEADLINE).await.unwrap();

        let plain = connection.call_typed(Method::from(COUNT), &1, DEADLINE).await;
        assert_failed(plain, CallError::UNKNOWN_METHOD, "count is a StreamMethod");
        let wrong = StreamMethod::<(), (), u8>::new("shout");
        let wrong = connection.stream_typed(wrong, &(), DEADLINE).await.unwrap();
        wrong.send(&1).await.unwrap();
        assert_failed(wrong.response().await, CallError::UNDECODABLE, "shout");
        let wrong = StreamMethod::<u32, String>::new("count");
        let item = connection.stream_typed(wrong, &1, DEADLINE).await.unwrap().recv().await;
        assert!(matches!(item, Err(CallError::OutcomeUnknown(Cause::Undecodable(_)))));

        talk.send(&"still".into()).await.unwrap();
        assert_eq!(talk.recv().await, Ok(Some("STILL".into())));
    });
}

fn an_endless_stream_takes_no_plain_calls_place_and_ends_with_a_drain(net: &Net) {
    run(async {
        let connection = serve(net, server()).await;
        let waiting = connection.stream_typed(WAIT, &(), DEADLINE).await.unwrap();
        assert_eq!(connection.call_typed(STOP, &(), DEADLINE).await, Ok(()));
        assert_eq!(waiting.response().await, Ok(true));
    });
}
