//! The peer of `peer.c`, in Rust.

use std::error::Error;
use std::io::{Read, stdin};
use std::time::Duration;

use sidelane::{
    CallError, Config, Context, Endpoint, Event, Handler, Lag, Runtime, TopicId, TopicOptions,
};

const SHOUT: u32 = 1;
const ANNOUNCE: u32 = 2;
const UNKNOWN: u32 = 3;
const NO_SUCH_METHOD: u32 = 404;

struct Server {
    news: Option<TopicId>,
}

impl Handler for Server {
    fn start(&mut self, cx: &mut Context<'_>) -> sidelane::Result<()> {
        self.news = Some(cx.topic("news", TopicOptions::new())?);
        Ok(())
    }

    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        let outcome = match event {
            Event::Request(request) => cx.accept(request).map(drop),
            Event::Message(message) => {
                cx.send_with_header(message.conn(), message.header(), &message)
            }
            Event::Call { responder, method: SHOUT, body, .. } => {
                cx.respond(responder, &body.to_ascii_uppercase())
            }
            Event::Call { responder, method: ANNOUNCE, body, .. } => {
                cx.publish(self.news.unwrap(), &body).and_then(|_| cx.respond(responder, &[]))
            }
            Event::Call { responder, .. } => cx.fail(responder, NO_SUCH_METHOD, "no such method"),
            _ => Ok(()),
        };
        outcome.unwrap();
    }
}

fn serve(config: &Config, address: &str) -> Result<(), Box<dyn Error>> {
    let server: Runtime = Runtime::start(config, |_| Server { news: None })?;
    println!("{}", server.listen(address)?.address());
    stdin().read_to_end(&mut Vec::new())?;
    Ok(server.shutdown()?)
}

/// Polls for so many events, and checks that each is what must come of `body`.
fn expect(endpoint: &mut Endpoint, body: &[u8], mut events: usize) {
    while events > 0 {
        endpoint.wait(None);
        endpoint.poll(|_, event| {
            match event {
                Event::Subscribed { .. } => {}
                Event::Message(message) | Event::Published { message, .. } => {
                    assert!(*message == *body)
                }
                Event::Response { token, result, .. } => match (token as u32, result) {
                    (SHOUT, Ok(answer)) => assert!(*answer == body.to_ascii_uppercase()),
                    (ANNOUNCE, Ok(answer)) => assert!(answer.is_empty()),
                    (UNKNOWN, Err(CallError::Failed { code: NO_SUCH_METHOD, .. })) => {}
                    other => panic!("{other:?}"),
                },
                Event::Closed { .. } | Event::Unsubscribed { .. } => panic!("{event:?}"),
                _ => return,
            }
            events -= 1;
        });
    }
}

fn visit(config: &Config, address: &str) -> Result<(), Box<dyn Error>> {
    let endpoint = &mut Endpoint::new(config)?;
    let conn = endpoint.connect(address)?;
    endpoint.subscribe(conn, "news", Lag::Hold)?;
    expect(endpoint, &[], 1);
    for size in [32, 1 << 10, 32 << 10, 1 << 20] {
        let body = Vec::from_iter((b'a'..=b'z').cycle().take(size));
        endpoint.send(conn, &body)?;
        expect(endpoint, &body, 1);
        for (method, events) in [(SHOUT, 1), (ANNOUNCE, 2), (UNKNOWN, 1)] {
            endpoint.call(conn, method, &body, Duration::from_secs(60), method.into())?;
            expect(endpoint, &body, events);
        }
    }
    println!("ok");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let config = Config::from_env()?.to_builder();
    let config = config.set("workers.idle", "sleep").set("workers.pinning", "off").build()?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => serve(&config, address),
        [role, address] if role == "visit" => visit(&config, address),
        _ => Err("usage: rust_peer serve|visit ADDRESS".into()),
    }
}
