//! The examples, run as their readers run them.

#[path = "../../examples/kv_store/client.rs"]
mod client;
#[path = "../../examples/kv_store/server.rs"]
mod server;
#[path = "../../examples/kv_store/table.rs"]
mod table;

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sidelane::Runtime;
use sidelane::handle::Handle;

use crate::harness::*;

tests! {
    ALL: the_store_runs,
        a_get_needs_no_cpu_of_the_servers_and_is_never_torn_or_recycled,
        the_feed_runs,
        the_transfer_runs,
        the_tokio_service_runs;
}

/// A test of the whole workspace builds them all.
pub fn program(name: &str) -> std::path::PathBuf {
    let tests = std::env::current_exe().unwrap();
    let program = tests.ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(program.exists(), "{program:?} is not built; run `cargo test --workspace`");
    program
}

fn example(name: &str, net: &Net) -> Command {
    let mut command = Command::new(program(name));
    command
        .arg(net.address())
        .envs(certificates::common_variables())
        .env("SIDELANE_POOL_SIZE", "8MiB")
        .env("SIDELANE_TIMEOUTS_ACCEPT", "60s");
    command.env("SIDELANE_TIMEOUTS_CONNECT", "60s").stderr(Stdio::inherit());
    command
}

/// Killed on drop.
pub struct Running(pub std::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub fn output_of(name: &str, net: &Net) -> String {
    let output = example(name, net).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn the_store_runs(net: &Net) {
    assert_eq!(output_of("kv_store", net), "1: uno\n2: two\n3: nothing\n");
}

/// Says whose it is, and which of its versions, in every byte.
fn value_of(key: u64, version: u64) -> Vec<u8> {
    let seed = (key << 32 | version) as usize;
    [&version.to_le_bytes()[..], &payload(table::MAX_VALUE - 8 - seed % 9, seed)].concat()
}

fn a_get_needs_no_cpu_of_the_servers_and_is_never_torn_or_recycled(net: &Net) {
    let mut store = Process::client(&net.address(), "", |node| {
        let config = config("workers.count=2 workers.pinning=off");
        let store = Runtime::start(&config, |_| server::Shard::new().unwrap()).unwrap();
        say(store.listen(&node.address).unwrap().address());
        hear();
    });
    let (address, stop) = (store.hear(), AtomicBool::new(false));
    let connect = || {
        client::Client::connect(&Handle::spawn(&config("workers.pinning=off")).unwrap(), &address)
    };
    let (reader, writer) = (connect().unwrap(), connect().unwrap());
    // More keys than their one bucket has slots, so that they push each other out.
    let keys: Vec<u64> =
        (0..).filter(|key| table::place_of(*key) == table::place_of(0)).take(6).collect();
    let (mut found, mut missing, mut newest) = (0, 0, [0; 6]);
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for (version, key) in (1..).zip(keys.iter().cycle()).take_while(|_| !stop.load(Relaxed))
            {
                writer.put(*key, &value_of(*key, version)).unwrap();
            }
        });
        let (reads, versions) = if net.is_shm() { (50_000, 20_000) } else { (500, 300) };
        for (at, key) in keys.iter().enumerate().cycle() {
            let value = reader.get(*key).inspect_err(|_| stop.store(true, Relaxed)).unwrap();
            let version = value
                .as_ref()
                .map_or(newest[at], |value| u64::from_le_bytes(*value.first_chunk().unwrap()));
            let is_right = version >= newest[at]
                && value.as_ref().is_none_or(|value| *value == value_of(*key, version));
            newest[at] = version;
            *if value.is_some() { &mut found } else { &mut missing } += 1;
            if !is_right
                || (found >= reads && version >= versions && missing > 0)
                || writing.is_finished()
            {
                stop.store(true, Relaxed);
                assert!(is_right, "key {key} gave {value:?}");
                break;
            }
        }
    });
    writer.put(1, b"kept").unwrap();
    // Over TCP, the store's endpoints carry out the reads.
    if !net.is_tcp() {
        store.freeze();
    }
    assert_eq!(reader.get(1).unwrap().unwrap(), b"kept");
    store.thaw();

    let (old, new) = (table::encode(Some((1, &[1; 200]))), table::encode(Some((2, &[2; 200]))));
    for at in 1..217 {
        let half_written = [&new[..at], &old[at..]].concat();
        assert!(matches!(table::decode(&half_written), table::Slot::Torn), "{at}");
    }
}

fn the_feed_runs(net: &Net) {
    let output = output_of("market_data", net);
    assert!(output.contains("recorder: got 20000, missed 0\n"), "{output}");
    let screen = output.lines().last().unwrap().split([' ', ',']);
    let counts: Vec<u64> = screen.filter_map(|word| word.parse().ok()).collect();
    assert!(counts[0] + counts[1] == 20_000 && counts[1] > 0, "{output}");
}

fn the_transfer_runs(net: &Net) {
    assert_eq!(output_of("scattered_transfer", net), "10000 of 10000 blocks are right\n");
}

fn the_tokio_service_runs(net: &Net) {
    use std::io::{BufRead, BufReader, Write};

    let mut command = example("tokio_service", net);
    let mut service = Running(command.arg("127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(service.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let (first, second) = (lines.next().unwrap(), lines.next().unwrap());
    let mut client = Node::new("");
    let conn = client.dial(first.strip_suffix(" answers HELLO").unwrap());
    client.call(conn, 1, b"quiet", DEADLINE, 0).unwrap();
    assert_eq!(client.response(), (0, Ok(b"QUIET".to_vec())));

    let http = second.split('/').nth(2).unwrap();
    eventually("the counters show both calls", || {
        let mut stream = std::net::TcpStream::connect(http).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let page = std::io::read_to_string(stream).unwrap();
        page.lines()
            .any(|line| line.starts_with("sidelane_messages_sent_total{") && line.ends_with("} 3"))
    });
}
