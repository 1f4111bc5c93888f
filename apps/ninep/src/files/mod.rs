//! What requests do to the exported directory. Everything here may block, and runs on workers.

mod attributes;
mod contents;
mod export;
mod fids;
mod identity;
mod listing;
mod locks;
mod names;
mod walking;
mod xattrs;

use std::sync::Arc;

pub(crate) use contents::Memory;
pub(crate) use export::{Export, Rules};
use fids::{Fid, Fids, State};
use rustix::io::{Errno, Result};

use crate::wire::{Data, IO_HEADER, Reply, Request};

/// One client's fids and locks, from its Tversion on.
pub(crate) struct Session {
    export: Arc<Export>,
    /// Tells its locks from other sessions'.
    serial: u64,
    pub(crate) msize: u32,
    fids: Fids,
    xattr_budget: xattrs::Budget,
}

impl Session {
    pub(crate) fn new(export: Arc<Export>, serial: u64, msize: u32) -> Self {
        let fids = Fids::new(export.clone());
        Self { export, serial, msize, fids, xattr_budget: Default::default() }
    }

    pub(crate) fn holds_fids(&self) -> bool {
        self.fids.find(|_| Some(())).is_some()
    }

    /// Lets go of all that it holds, also if a request is still stuck.
    pub(crate) fn close(&self) {
        self.export.locks.release_session(self.serial);
        self.fids.close();
    }

    pub(crate) fn answer(&self, request: Request<'_>) -> Reply {
        self.try_answer(request).unwrap_or_else(Reply::from)
    }

    fn try_answer(&self, request: Request<'_>) -> Result<Reply> {
        let most = |count: u32| count.min(self.msize - IO_HEADER) as usize;
        match request {
            // diod's clients take this error to mean that none is needed.
            Request::Auth { .. } => Err(Errno::NOENT),
            Request::Attach { fid, user, tree, uid, .. } => self.attach(fid, user, tree, uid),
            Request::Walk { fid, new, names } => {
                self.look(fid, |at| self.walk(at, fid, new, &names))
            }
            Request::Clunk { fid } => {
                self.release(fid, |at| self.finish_xattr(at)).map(|()| Reply::Clunk)
            }
            Request::Remove { fid } => {
                self.release(fid, |at| self.remove(at)).map(|()| Reply::Remove)
            }
            Request::Statfs { fid } => self.look(fid, attributes::usage),
            Request::Getattr { fid, .. } => {
                self.look(fid, |file| attributes::get(file, self.msize))
            }
            Request::Setattr { fid, change } => self.change(fid, None, |at| self.set(at, &change)),
            Request::Readlink { fid } => self.look(fid, |at| names::read_link(at, most(u32::MAX))),
            Request::Open { fid, flags } => self.look(fid, |at| self.open(at, fid, flags)),
            Request::Create { fid, name, flags, mode, gid } => {
                self.change(fid, Some(gid), |dir| self.create(dir, fid, name, flags, mode))
            }
            Request::Read { fid, offset, count } => {
                let mut data = vec![0; most(count)];
                let count = self.read(fid, offset, data.len(), Memory::Bytes(&mut data))?;
                data.truncate(count as usize);
                Ok(Reply::Read { data: Data(data) })
            }
            Request::Write { fid, offset, data: Data(data) } => {
                let count = self.write(fid, offset, data.len(), Memory::Bytes(data))?;
                Ok(Reply::Write { count })
            }
            Request::Fsync { fid, data_only } => {
                self.look(fid, |at| contents::sync(at, data_only != 0))
            }
            Request::Readdir { fid, offset, count } => {
                self.look(fid, |dir| self.list(dir, offset, most(count)))
            }
            Request::Mkdir { dir, name, mode, gid } => {
                self.change(dir, Some(gid), |dir| self.make_directory(dir, name, mode))
            }
            Request::Symlink { dir, name, target, gid } => {
                self.change(dir, Some(gid), |dir| self.make_symlink(dir, name, target))
            }
            Request::Mknod { dir, name, mode, gid, .. } => {
                self.change(dir, Some(gid), |dir| self.make_node(dir, name, mode))
            }
            Request::Link { dir, fid, name } => {
                self.change(dir, None, |dir| self.link(dir, name, fid))
            }
            Request::Rename { fid, dir, name } => {
                self.change(dir, None, |dir| self.rename(fid, dir, name))
            }
            Request::RenameAt { old_dir, old_name, dir, name } => {
                self.change(dir, None, |dir| self.rename_at(old_dir, old_name, dir, name))
            }
            Request::UnlinkAt { dir, name, flags } => {
                self.change(dir, None, |dir| names::unlink(dir, name, flags))
            }
            Request::XattrWalk { fid, new, name } => {
                self.look(fid, |at| self.fetch_xattr(at, fid, new, name))
            }
            Request::XattrCreate { fid, name, size, flags } => {
                self.change(fid, None, |at| self.begin_xattr(at, fid, name, size, flags))
            }
            Request::Lock { fid, kind, claim, .. } => {
                self.look(fid, |at| self.lock(at, fid, kind, claim))
            }
            Request::Getlock { fid, kind, claim } => {
                self.look(fid, |at| self.test_lock(at, fid, kind, claim))
            }
            Request::Version { .. }
            | Request::Flush { .. }
            | Request::ReadWindow { .. }
            | Request::WriteWindow { .. } => Err(Errno::OPNOTSUPP),
        }
    }

    /// Does something with a fid, as its user.
    fn look<T>(&self, fid: u32, act: impl FnOnce(&Fid) -> Result<T>) -> Result<T> {
        let fid = self.reach(fid)?;
        identity::act_as(fid.user.as_deref(), None, || act(&fid))
    }

    /// The same for a change. What it creates belongs to `group`, when acting as users.
    fn change<T>(
        &self,
        fid: u32,
        group: Option<u32>,
        act: impl FnOnce(&Fid) -> Result<T>,
    ) -> Result<T> {
        self.export.check_writable()?;
        let fid = self.reach(fid)?;
        identity::act_as(fid.user.as_deref(), group, || act(&fid))
    }

    /// A fid whose file has left the export is stale, unless that file is open.
    fn reach(&self, fid: u32) -> Result<Arc<Fid>> {
        let fid = self.fids.get(fid)?;
        if !matches!(fid.state, State::File(_)) {
            self.export.check_inside(&fid.node)?;
        }
        Ok(fid)
    }

    /// Frees a fid, whatever comes of its last act.
    fn release(&self, number: u32, last: impl FnOnce(&Fid) -> Result<()>) -> Result<()> {
        let fid = self.fids.remove(number)?;
        if fid.descriptor().is_ok() {
            self.export.locks.release_fid(fid.node.qid.path, self.serial, number);
        }
        identity::act_as(fid.user.as_deref(), None, || last(&fid))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // A request that outlasted the close may have taken one.
        self.export.locks.release_session(self.serial);
    }
}
