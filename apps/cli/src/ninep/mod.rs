//! `sidelane 9p`.

mod copy;
mod list;
mod serve;

use std::time::Duration;

use clap::{Args, Subcommand};
use sidelane::Address;
use sidelane_ninep::{Client, ClientOptions, Error};

use crate::failure::Failure;
use crate::{ConfigSource, examples, values};

#[derive(Subcommand)]
pub enum Command {
    /// Export a directory, for Linux to mount over RDMA or TCP, and for ls, get and put
    #[command(after_help = examples::NINEP_SERVE)]
    Serve(serve::Options),
    /// List a directory of a server
    #[command(after_help = examples::NINEP_LS)]
    Ls(list::Options),
    /// Copy a file or a directory from a server
    #[command(after_help = examples::NINEP_GET)]
    Get(copy::Options),
    /// Copy a file or a directory to a server
    #[command(after_help = examples::NINEP_PUT)]
    Put(copy::Options),
}

pub fn run(command: &Command) -> Result<(), Failure> {
    match command {
        Command::Serve(options) => serve::run(options),
        Command::Ls(options) => list::run(options),
        Command::Get(options) => copy::get(options),
        Command::Put(options) => copy::put(options),
    }
}

#[derive(Args)]
struct Connection {
    /// The server: shm://NAME, tcp://HOST:PORT or rdma://HOST:PORT
    #[arg(value_name = "ADDR")]
    address: Address,
    /// Use SEND and RECV alone, as a mount does, for an RDMA server without the rkey extension
    #[arg(long)]
    plain: bool,
    /// How long to wait for each answer, once connected
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::parse_length)]
    timeout: Duration,
    #[command(flatten)]
    source: ConfigSource,
}

impl Connection {
    fn open(&self) -> Result<Client, Failure> {
        let options = ClientOptions::new().config(self.source.load()?).timeout(self.timeout);
        let hint = self.address.service().map_or("", |_| " (PATH is an argument of its own)");
        let connected = Client::connect_with(&self.address, &options.plain(self.plain));
        connected.map_err(|error| match error.into() {
            Failure::Run(cause) => {
                Failure::Run(format!("cannot connect to {}: {cause}{hint}", self.address))
            }
            other => other,
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Transport(error) => error.into(),
            Error::TimedOut(_) => Self::Run(format!("{error}; --timeout sets how long to wait")),
            other => Self::Run(other.to_string()),
        }
    }
}
