//! `sidelane stream`: the options and the tests of rdma-core's `rstream`.

mod exchange;
mod socket;
mod table;

use clap::{Args, ValueEnum};
use exchange::{Exchange, Test};
use socket::Door;

use crate::ConfigSource;
use crate::failure::{Failure, print};

const SYNC_LEN: usize = 16;
const MAX_SIZE: usize = 1 << 30;

#[derive(Args)]
pub struct Options {
    /// Be the client of this host, of shm://NAME or of tcp://HOST:PORT
    #[arg(short, value_name = "ADDRESS")]
    server: Option<String>,
    /// Listen at this address, at shm://NAME or at tcp://HOST:PORT. For an RDMA client, the address to connect from
    #[arg(short, value_name = "ADDRESS")]
    bind: Option<String>,
    /// How addresses are written. It changes nothing, and InfiniBand GIDs are not supported
    #[arg(short, value_parser = ["name", "ip", "ipv6"])]
    format: Option<String>,
    /// The port
    #[arg(short, default_value_t = 7471)]
    port: u16,
    /// Half of each buffer's size. Over TCP the kernel chooses
    #[arg(short = 'B', value_name = "SIZE", default_value = "512KiB", value_parser = parse_size)]
    buffer: usize,
    /// Taken and ignored: as much goes inline as the device allows
    #[arg(short, value_name = "SIZE")]
    inline: Option<usize>,
    /// The round trips of a custom test [default: 1]
    #[arg(short = 'I', value_parser = crate::values::parse_count)]
    iterations: Option<u64>,
    /// The transfers each way in each of them [default: 1000]
    #[arg(short = 'C', value_parser = crate::values::parse_count)]
    count: Option<u64>,
    /// The bytes in each transfer [default: 1000], or `all` for more sizes in the usual tests
    #[arg(short = 'S', value_parser = parse_choice)]
    size: Option<SizeChoice>,
    /// The seconds between heartbeats [default: rdma.heartbeat]
    #[arg(short, value_name = "SECONDS", value_parser = crate::values::parse_count)]
    keepalive: Option<u64>,
    /// A test option, or its first letter. Give both sides the same test
    #[arg(short = 'T', value_enum, ignore_case = true, value_name = "OPTION")]
    test: Vec<Trait>,
    #[command(flatten)]
    source: ConfigSource,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Trait {
    /// Use the kernel's TCP sockets
    #[value(alias = "s")]
    Sockets,
    /// Spin briefly and then sleep, as blocking does
    #[value(alias = "a")]
    Async,
    /// Use blocking calls
    #[value(alias = "b")]
    Blocking,
    /// As sockets. The server does not fork
    #[value(alias = "f")]
    Fork,
    /// Spin on non-blocking calls, which is the default
    #[value(alias = "n", alias = "nonblock")]
    Nonblocking,
    /// Taken and ignored: names are always looked up
    #[value(alias = "r")]
    Resolve,
    /// Check every byte
    #[value(alias = "v")]
    Verify,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SizeChoice {
    All,
    One(usize),
}

fn parse_size(text: &str) -> Result<usize, String> {
    match sidelane::parse_size(text).map_err(|error| error.to_string())? {
        size @ 1..=MAX_SIZE => Ok(size),
        _ => Err("write a size from 1 byte to 1GiB".to_owned()),
    }
}

fn parse_choice(text: &str) -> Result<SizeChoice, String> {
    if text.eq_ignore_ascii_case("all") {
        Ok(SizeChoice::All)
    } else {
        parse_size(text).map(SizeChoice::One)
    }
}

impl Options {
    fn has(&self, wanted: Trait) -> bool {
        self.test.contains(&wanted)
    }

    fn spins(&self) -> bool {
        let mut ways = self.test.iter().rev();
        ways.find(|way| matches!(way, Trait::Async | Trait::Blocking | Trait::Nonblocking))
            .is_none_or(|way| *way == Trait::Nonblocking)
    }

    /// The tests of each connection in turn.
    fn plan(&self) -> Vec<Vec<Test>> {
        let sizes: Vec<usize> = match self.size {
            None => vec![64, 4 << 10, 64 << 10, 1 << 20],
            Some(SizeChoice::One(size)) => vec![size],
            Some(SizeChoice::All) => [64]
                .into_iter()
                .chain((7..=22).flat_map(|power| [2 << power >> 1, 3 << power >> 1]))
                .collect(),
        };
        let one_size = matches!(self.size, Some(SizeChoice::One(_))).then(|| sizes[0]);
        if self.iterations.or(self.count).is_some() || one_size.is_some() {
            let (count, iterations) = (self.count.unwrap_or(1000), self.iterations.unwrap_or(1));
            let size = one_size.unwrap_or(1000);
            return vec![vec![Test { name: "custom".to_owned(), size, count, iterations }]];
        }
        let test = |size: usize, is_latency: bool| {
            let repeats = match size {
                ..0x400 => 100_000,
                0x400..0x1_0000 => 10_000,
                0x1_0000..0x10_0000 => 1000,
                _ => 100,
            };
            let (kind, count, iterations) =
                if is_latency { ("lat", 1, repeats) } else { ("bw", repeats, 1) };
            Test { name: format!("{}_{kind}", table::size(size as u64)), size, count, iterations }
        };
        [true, false].map(|kind| sizes.iter().map(|size| test(*size, kind)).collect()).into()
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let (door, plan) = (Door::new(options)?, options.plan());
    let longest = plan.iter().flatten().map(|test| test.size).fold(SYNC_LEN, usize::max);
    let mut exchange = Exchange::new(longest, options.server.is_some(), options.has(Trait::Verify));
    // A server's heading shows that it is listening. A client's waits until it has connected.
    let is_client = options.server.is_some();
    if !is_client {
        print(table::HEADING)?;
    }
    for (turn, tests) in plan.into_iter().enumerate() {
        let mut socket = door.open(options.spins())?;
        if is_client && turn == 0 {
            print(table::HEADING)?;
        }
        for test in tests {
            let time = socket.run(&mut exchange, &test)?;
            print(table::row(&test, time))?;
        }
    }
    Ok(())
}
