//! `sidelane 9p serve`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;

use clap::Args;
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use sidelane::{Address, Transport};
use sidelane_ninep::{Error, IpNet, Server, ServerOptions};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::failure::{Failure, log, print};
use crate::{ConfigSource, values};

/// The most that Linux allows by default.
const DESCRIPTORS: u64 = 1 << 20;
/// Lines beyond these are dropped while standard error takes none.
const LOG_BACKLOG: usize = 1024;

#[derive(Args)]
pub struct Options {
    /// The directory to export
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Where to listen: shm://NAME, tcp://HOST:PORT or rdma://HOST:PORT. It can be repeated
    #[arg(long, value_name = "ADDR", required = true)]
    listen: Vec<Address>,
    /// Refuse every change
    #[arg(long)]
    read_only: bool,
    /// Take clients from these networks alone, such as 10.0.0.0/24. TCP needs it, and loopback admits
    /// every local user [default: over RDMA, from any]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = parse_network)]
    allow: Vec<IpNet>,
    /// Act as the user whom a client claims to be, root included. It needs root
    #[arg(long)]
    as_user: bool,
    /// The longest message of a mount, which over RDMA locks 36 times as much memory
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = sidelane::parse_size)]
    msize: usize,
    /// How many clients can be connected at once
    #[arg(long, value_name = "N", default_value = "256", value_parser = values::parse_count)]
    max_clients: u64,
    /// How many fids each client can have [default: a third of the descriptor limit, up to 262144]
    #[arg(long, value_name = "N", value_parser = values::parse_count)]
    max_fids: Option<u64>,
    #[command(flatten)]
    source: ConfigSource,
}

fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let (text, remedy) = (text.trim(), "write a network such as 10.0.0.0/24, or one address");
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| remedy)
}

impl Options {
    fn for_server(&self) -> Result<ServerOptions, Failure> {
        let options = ServerOptions::new().config(self.source.load()?).msize(self.msize);
        let options = options.read_only(self.read_only).as_user(self.as_user);
        let options = self.allow.iter().copied().fold(options, ServerOptions::allow);
        let options =
            self.max_fids.iter().fold(options, |options, most| options.max_fids(*most as usize));
        Ok(options.max_clients(self.max_clients as usize))
    }

    /// Who gets in, where that may be a surprise.
    fn caution(&self) -> Option<&'static str> {
        let uses = |transport| self.listen.iter().any(|address| address.transport() == transport);
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let has_loopback = |network: &IpNet| {
            network.addr().is_loopback() || loopback.iter().any(|own| network.contains(own))
        };
        match (uses(Transport::Rdma), uses(Transport::Tcp), self.allow.is_empty()) {
            (true, _, true) => {
                Some("any host that reaches the RDMA port can connect; --allow limits that")
            }
            (_, true, _) if self.allow.iter().any(has_loopback) => Some(
                "every user of this host can connect over TCP; shm:// admits chosen ones alone",
            ),
            (false, false, false) => {
                Some("--allow has no effect over shared memory, which admits users and not hosts")
            }
            _ => None,
        }
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    // Each fid takes a descriptor. Root may be able to go beyond the hard limit.
    if getrlimit(Resource::Nofile).maximum.is_some_and(|most| most < DESCRIPTORS) {
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(DESCRIPTORS), maximum: Some(DESCRIPTORS) },
        );
    }
    crate::raise_descriptor_limit();
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(Failure::signals)?;
    let server = match Server::bind(&options.directory, &options.listen, &options.for_server()?) {
        Err(error @ Error::Local { .. }) => return Err(Failure::usage(error)),
        server => server?,
    };
    umask(Mode::empty());
    let stopper = server.stopper();
    crate::in_background(move || signals.forever().for_each(|_| stopper.stop()))?;
    options.caution().into_iter().for_each(log);
    server
        .addresses()
        .iter()
        .try_for_each(|address| print(format_args!("listening on {address}\n")))?;
    let (notices, lines) = sync_channel::<String>(LOG_BACKLOG);
    crate::in_background(move || lines.into_iter().for_each(log))?;
    server.run(|notice| drop(notices.try_send(notice.to_string())));
    Ok(())
}
