//! The server of `docs/tokio.md`, with a task for each call.

use std::time::Duration;

use sidelane::handle::{Call, Handle};
use tokio::runtime::Runtime;

use super::calls::{caller, expect_every_response};
use super::{becomes_whole, counters, pool, scaled};
use crate::harness::*;

tests! {
    ALL: row_48_a_burst_from_a_client_that_exits_leaves_the_server_as_it_was,
        row_49_frozen_callers_do_not_hold_up_a_handles_healthy_one;
}

fn serve<F: Future<Output = sidelane::Result<()>> + Send + 'static>(
    net: &Net,
    answer: fn(Call) -> F,
) -> (Runtime, Handle, String) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let handle = runtime.block_on(async { Handle::on_tokio(&config(&pool(net))).unwrap() });
    let acceptor = handle.listen(net.address()).unwrap();
    let address = acceptor.address().to_string();
    runtime.spawn(async move {
        while let Ok(connection) = acceptor.accept().await {
            tokio::spawn(async move {
                while let Ok(Some(call)) = connection.next_call().await {
                    tokio::spawn(answer(call));
                }
            });
        }
    });
    (runtime, handle, address)
}

async fn answer_late(call: Call) -> sidelane::Result<()> {
    tokio::time::sleep(Duration::from_secs(if call.is_empty() { 0 } else { 2 })).await;
    call.respond(&vec![0; call.method() as usize]).await
}

fn row_48_a_burst_from_a_client_that_exits_leaves_the_server_as_it_was(net: &Net) {
    let (_runtime, server, address) = serve(net, answer_late);
    for response in [4 * KIB, scaled(net, MIB)] {
        let mut flood = Process::client(&address, "", |client| {
            let (calls, response): (usize, u32) =
                (hear().parse().unwrap(), hear().parse().unwrap());
            let mut lanes = [(); 16].map(|()| (client.dial(&client.address.clone()), 0));
            loop {
                for (conn, made) in &mut lanes {
                    while *made < calls
                        && client.call(*conn, response, &[1; 2000], DEADLINE, 0).is_ok()
                    {
                        *made += 1;
                    }
                }
                client.wait(None);
                client.poll(|_, _| {});
            }
        });
        flood.say(format!("{}\n{response}", scaled(net, 4096)));
        eventually("the requests pile up", || {
            let holders = counters(&server.stats()).holders;
            holders.len() == 16
                && holders.iter().map(|one| one.kept_bytes as usize).sum::<usize>()
                    > scaled(net, 16 * MIB)
        });
        let (mut healthy, conn, _) = caller(&address, 1, 4 * KIB);
        assert_eq!(healthy.response().1.unwrap().len(), 4 * KIB);
        flood.kill();
        healthy.turn();
        becomes_whole(&server.stats());
        healthy.call(conn, scaled(net, 30 * MIB) as u32 / 8, b"", DEADLINE, 0).unwrap();
        healthy.response().1.unwrap();
    }
}

async fn answer_in_place(call: Call) -> sidelane::Result<()> {
    call.respond_buf(call.alloc(call.method() as usize).await?).await
}

fn row_49_frozen_callers_do_not_hold_up_a_handles_healthy_one(net: &Net) {
    let len = scaled(net, MIB);
    for ((_runtime, server, address), count) in
        [(serve(net, answer_late), 1), (serve(net, answer_in_place), 5)]
    {
        let frozen = Vec::from_iter((1..=count).map(|holders| {
            let client = caller(&address, 100, len);
            let is_waiting = |one: &&sidelane::stats::Holder| one.lent_bytes > 0;
            eventually("responses wait", || {
                counters(&server.stats()).holders.iter().filter(is_waiting).count() == holders
            });
            client
        }));
        let (mut healthy, ..) = caller(&address, 30, len);
        (0..30).for_each(|_| assert_eq!(healthy.response().1.unwrap().len(), len));
        drop(healthy);
        expect_every_response(frozen, len);
        becomes_whole(&server.stats());
    }
}
