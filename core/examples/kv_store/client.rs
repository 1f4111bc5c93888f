//! A blocking client, which any number of threads can share.

use std::time::{Duration, Instant};

use sidelane::handle::{Blocking, Connection, Handle};
use sidelane::{ConnectOptions, Error, Hello, RemoteWindow, Result};

use super::table::{self, BUCKET, PUT, SHARDS, SLOT, Slot};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Client {
    shards: Vec<(Connection, RemoteWindow)>,
}

impl Client {
    pub fn connect(handle: &Handle, address: &str) -> Result<Self> {
        let connect = |shard: usize| {
            let options = ConnectOptions::new().hello(Hello::new().data(&[shard as u8]));
            let connection = handle.connect_with(address, &options).wait(TIMEOUT)?;
            let table = connection.window().wait(TIMEOUT)?;
            Ok((connection, table.ok_or(Error::Invalid(format!("{address} is no store")))?))
        };
        Ok(Self { shards: (0..SHARDS).map(connect).collect::<Result<_>>()? })
    }

    pub fn put(&self, key: u64, value: &[u8]) -> Result<()> {
        let (connection, _) = &self.shards[table::place_of(key).0];
        let request = [&key.to_le_bytes(), value].concat();
        connection.call(PUT, &request, TIMEOUT).wait(Duration::MAX).map(drop)
    }

    /// One read of the server's memory, and another only if a PUT got in its way.
    pub fn get(&self, key: u64) -> Result<Option<Vec<u8>>> {
        let ((shard, offset), start) = (table::place_of(key), Instant::now());
        let (connection, window) = &self.shards[shard];
        while start.elapsed() < TIMEOUT {
            let (bucket, mut is_torn) =
                (connection.read(window, offset, BUCKET).wait(TIMEOUT)?, false);
            for slot in bucket.chunks(SLOT).map(table::decode) {
                match slot {
                    Slot::Holds(found, value) if found == key => return Ok(Some(value.to_vec())),
                    Slot::Torn => is_torn = true,
                    _ => {}
                }
            }
            if !is_torn {
                return Ok(None);
            }
        }
        Err(Error::TimedOut)
    }
}
