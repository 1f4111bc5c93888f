//! One worker of the store. It owns a shard, and runs only for a PUT.

use sidelane::{Context, Event, Handler, Hello, Rights, Window};

use super::table::{self, BUCKET, BUCKETS, MAX_VALUE, PUT, SLOT, Slot};

const BAD_REQUEST: u32 = 400;

pub struct Shard {
    table: Window,
    evictions: usize,
}

impl Shard {
    pub fn new() -> sidelane::Result<Self> {
        let table = Window::new(BUCKETS * BUCKET, Rights::READ)?;
        (0..table.size()).step_by(SLOT).try_for_each(|at| table.write(at, &table::encode(None)))?;
        Ok(Self { table, evictions: 0 })
    }

    /// Uses the key's own slot, or else an empty one, or else another key's, as a cache does.
    fn put(&mut self, key: u64, value: &[u8]) -> sidelane::Result<()> {
        let (start, mut bucket) = (table::place_of(key).1, [0; BUCKET]);
        self.table.read(start, &mut bucket)?;
        // Slots fill in order and are never emptied, so the key cannot be behind an empty one.
        let is_usable =
            |slot| !matches!(table::decode(slot), Slot::Holds(other, _) if other != key);
        let slot = bucket.chunks(SLOT).position(is_usable).unwrap_or_else(|| {
            self.evictions += 1;
            self.evictions % (BUCKET / SLOT)
        });
        self.table.write(start + slot * SLOT, &table::encode(Some((key, value))))
    }
}

impl Handler for Shard {
    fn event(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        // An error here means that the client has gone, or that it is told.
        let _ = match event {
            Event::Request(request) => match request.peer().data[..] {
                [shard] if usize::from(shard) != cx.worker() => cx.hand_off(request, shard.into()),
                _ => cx.accept_with(request, &Hello::new().window(&self.table)).map(drop),
            },
            Event::Call { responder, method, body, .. } => match body.split_first_chunk() {
                Some((key, value)) if method == PUT && value.len() <= MAX_VALUE => self
                    .put(u64::from_le_bytes(*key), value)
                    .and_then(|()| cx.respond(responder, &[])),
                _ => cx.fail(responder, BAD_REQUEST, "send a PUT, with a value of up to 239 bytes"),
            },
            _ => Ok(()),
        };
    }
}
