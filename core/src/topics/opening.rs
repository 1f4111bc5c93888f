//! Opening and closing a topic.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use super::backlog::Backlog;
use super::history::{self, History};
use super::sharing::RUN;
use super::{Topic, TopicOptions, Topics, check_name};
use crate::base::next_serial;
use crate::connection::Connections;
use crate::{Error, Result, TopicId};

/// Tells this opening of a topic from any other, in any process. It is never 0.
pub(super) fn new_instance() -> u64 {
    // A forked child has its parent's random keys.
    RandomState::new().hash_one((std::process::id(), SystemTime::now())).max(1)
}

pub(super) fn name_in_use(name: &str) -> Error {
    Error::Invalid(format!("there is a topic {name:?} already; close it first"))
}

impl Topics {
    pub(crate) fn open(
        &mut self,
        connections: &mut Connections,
        name: &str,
        options: TopicOptions,
    ) -> Result<TopicId> {
        connections.check_origin()?;
        check_name(name)?;
        history::check_length(connections, options.history)?;
        self.take_news(connections);
        if let Some(worker) = self.worker.clone().filter(|_| options.is_across_workers) {
            return self.open_across_workers(connections, &worker, name, options);
        } else if self.names.contains_key(name) {
            return Err(name_in_use(name));
        }
        let key = self.insert(name, options, new_instance());
        self.list(connections, key);
        Ok(self.topics[key].id)
    }

    pub(super) fn insert(&mut self, name: &str, options: TopicOptions, instance: u64) -> usize {
        let key = self.topics.vacant_key();
        if options.history > 0 {
            self.histories.add(key);
        }
        self.topics.insert(Topic {
            id: TopicId { key, serial: next_serial() },
            name: name.to_owned(),
            instance,
            options,
            next: 1,
            backlog: Backlog::default(),
            history: History::default(),
            members: Vec::new(),
            holders: 0,
            grouped: 0,
            may_group_at: RUN,
            group: None,
            is_closed: false,
            replica: None,
            meters: Arc::default(),
        })
    }

    /// Has subscribers and the counters find the topic by its name.
    pub(super) fn list(&mut self, connections: &mut Connections, key: usize) {
        let (name, meters) = (self.topics[key].name.clone(), self.topics[key].meters.clone());
        self.names.insert(name.clone(), key);
        connections.endpoint.report(move |board| board.topics.list(name, meters));
        self.join_waiting(connections, key);
    }

    /// Frees the topic's name, unless a newer one has it.
    pub(super) fn unlist(&mut self, connections: &Connections, key: usize) {
        if self.names.get(&self.topics[key].name) == Some(&key) {
            let name = self.topics[key].name.clone();
            self.names.remove(&name);
            connections.endpoint.report(move |board| board.topics.unlist(&name));
        }
    }

    pub(crate) fn close(&mut self, connections: &mut Connections, id: TopicId) {
        match self.find(connections, id) {
            Ok(Topic { replica: Some(_), .. }) => self.close_across_workers(connections, id.key),
            Ok(_) => self.end(connections, id.key),
            Err(_) => {}
        }
    }

    /// Nothing more is published. Each member is ended when it has had the rest.
    pub(super) fn end(&mut self, connections: &mut Connections, key: usize) {
        self.disband(connections, key);
        self.unlist(connections, key);
        self.forget_unneeded(connections, key);
        self.topics[key].is_closed = true;
        for member in self.topics[key].members.clone() {
            self.members[member].holds_back = None;
            self.leave_line(connections, member);
            self.fall_behind(connections, member);
        }
        self.remove_if_over(key);
    }

    pub(super) fn remove_if_over(&mut self, key: usize) {
        if self.topics[key].is_closed && self.topics[key].members.is_empty() {
            let topic = self.topics.remove(key);
            if topic.options.history > 0 {
                self.histories.remove(key, &topic.history);
            }
        }
    }
}
