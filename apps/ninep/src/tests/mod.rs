//! A real server over shared memory or TCP, and clients that send what no well-behaved one would.

mod boundary;
mod hostile_server;
mod operations;
mod protocol;
mod tcp;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::client::link::Link;
use crate::wire::{
    Change, Claim, Data, DirEntry, Field, NONE, Reply, Request, VERSION, open, valid,
};
use crate::{ClientOptions, Server, ServerOptions, Stopper};

const ROOT: u32 = 0;

/// A server of `scratch/export`, beside `scratch/outside/secret`.
struct Served {
    scratch: tempfile::TempDir,
    address: String,
    stopper: Stopper,
    thread: Option<JoinHandle<()>>,
}

impl Served {
    fn new() -> Self {
        Self::with(ServerOptions::new())
    }

    fn with(options: ServerOptions) -> Self {
        Self::at(None, options)
    }

    /// Over shared memory, unless it is given an address.
    fn at(address: Option<&str>, options: ServerOptions) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        ["export/a/b", "outside"].iter().for_each(|dir| fs::create_dir_all(at(dir)).unwrap());
        fs::write(at("export/file"), "contents").unwrap();
        fs::write(at("outside/secret"), "secret").unwrap();
        let socket = format!("shm://{}", at("socket").display());
        let server = Server::bind(at("export"), &[address.unwrap_or(&socket)], &options).unwrap();
        let (address, stopper) = (server.addresses()[0].to_string(), server.stopper());
        let thread = Some(std::thread::spawn(|| server.run(|_| {})));
        Self { scratch, address, stopper, thread }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.scratch.path().join("export").join(path)
    }

    fn connect(&self) -> Raw {
        Raw { link: Link::connect(&self.address, &ClientOptions::new()).unwrap(), last_fid: ROOT }
    }

    fn attach(&self) -> Raw {
        let mut raw = self.connect();
        raw.ask(Request::Version { msize: 8192, version: VERSION }).unwrap();
        raw.ask(Request::Attach { fid: ROOT, auth: NONE, user: b"", tree: b"", uid: NONE })
            .unwrap();
        raw
    }

    /// How many descriptors of this process lead into the export.
    fn descriptors(&self) -> usize {
        let targets = fs::read_dir("/proc/self/fd")
            .unwrap()
            .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
        targets.filter(|target| target.starts_with(self.path(""))).count()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.stopper.stop();
        self.thread.take().into_iter().for_each(|thread| thread.join().unwrap());
    }
}

struct Raw {
    link: Link,
    last_fid: u32,
}

impl Raw {
    fn ask(&mut self, request: Request<'_>) -> Result<Reply, Errno> {
        match self.link.call(&request).unwrap() {
            Reply::Error { errno } => Err(Errno::from_raw_os_error(errno as i32)),
            reply => Ok(reply),
        }
    }

    /// A walk that stops short is `ENOENT`.
    fn walk_names(&mut self, fid: u32, names: Vec<&[u8]>) -> Result<u32, Errno> {
        self.last_fid += 1;
        let count = names.len();
        match self.ask(Request::Walk { fid, new: self.last_fid, names })? {
            Reply::Walk { qids } if qids.len() == count => Ok(self.last_fid),
            _ => Err(Errno::NOENT),
        }
    }

    fn walk_from(&mut self, fid: u32, path: &str) -> Result<u32, Errno> {
        self.walk_names(fid, path.split_terminator('/').map(str::as_bytes).collect())
    }

    fn walk(&mut self, path: &str) -> u32 {
        self.walk_from(ROOT, path).unwrap()
    }

    fn open(&mut self, path: &str, flags: u32) -> Result<u32, Errno> {
        let fid = self.walk_from(ROOT, path)?;
        self.ask(Request::Open { fid, flags }).map(|_| fid)
    }

    fn create(&mut self, name: &[u8], flags: u32, mode: u32) -> Result<u32, Errno> {
        let fid = self.walk("");
        self.ask(Request::Create { fid, name, flags, mode, gid: NONE }).map(|_| fid)
    }

    fn read(&mut self, fid: u32) -> Result<Vec<u8>, Errno> {
        let Reply::Read { data } = self.ask(Request::Read { fid, offset: 0, count: u32::MAX })?
        else {
            panic!()
        };
        Ok(data.0)
    }

    fn write(&mut self, fid: u32, offset: u64, data: &[u8]) -> Result<Reply, Errno> {
        self.ask(Request::Write { fid, offset, data: Data(data) })
    }

    fn set(&mut self, fid: u32, valid: u32, value: u32) -> Result<Reply, Errno> {
        let change = Change {
            valid,
            mode: value,
            uid: value,
            gid: value,
            size: value.into(),
            ..Change::default()
        };
        self.ask(Request::Setattr { fid, change })
    }

    fn list(&mut self, fid: u32, offset: u64, count: u32) -> Vec<DirEntry> {
        let Ok(Reply::Readdir { entries }) = self.ask(Request::Readdir { fid, offset, count })
        else {
            panic!()
        };
        let mut rest = &entries.0[..];
        std::iter::from_fn(|| DirEntry::take(&mut rest)).collect()
    }

    fn set_xattr(
        &mut self,
        path: &str,
        name: &[u8],
        value: &[u8],
        flags: u32,
    ) -> Result<Reply, Errno> {
        let fid = self.walk(path);
        self.ask(Request::XattrCreate { fid, name, size: value.len() as u64, flags })?;
        self.write(fid, 0, value)?;
        self.ask(Request::Clunk { fid })
    }

    fn xattr(&mut self, path: &str, name: &[u8]) -> Result<Vec<u8>, Errno> {
        let fid = self.walk(path);
        self.ask(Request::XattrWalk { fid, new: fid, name })?;
        self.read(fid)
    }

    /// Whether it was granted.
    fn lock(&mut self, fid: u32, pid: u32, kind: u8, start: u64, length: u64) -> bool {
        let claim = Claim { start, length, pid, host: b"host".to_vec() };
        self.ask(Request::Lock { fid, kind, flags: 0, claim }).unwrap() == Reply::Lock { status: 0 }
    }
}

/// All that a change under `path` could show in.
fn snapshot(path: &Path) -> String {
    let stat = fs::symlink_metadata(path).unwrap();
    let mut text =
        format!("{path:?} {} {} {}.{}\n", stat.mode(), stat.len(), stat.ctime(), stat.ctime_nsec());
    if stat.is_dir() {
        text.extend(fs::read_dir(path).unwrap().map(|entry| snapshot(&entry.unwrap().path())));
    }
    text
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
}
