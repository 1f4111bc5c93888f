//! A queue without locks that starts empty-handed, and grows when its length reaches a new height.

use std::sync::OnceLock;

use crossbeam_queue::ArrayQueue;

/// Most queues stay short, so the first ring is small. Fast growth keeps the chain of rings short.
const FIRST_CAPACITY: usize = 16;
const GROWTH: usize = 4;

/// One thread pushes, and any may pop. Pushes go to the last of a chain of ever larger rings.
pub(super) struct Queue<T>(OnceLock<Box<Ring<T>>>);

struct Ring<T> {
    items: ArrayQueue<T>,
    larger: Queue<T>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T> Queue<T> {
    pub(super) fn push(&self, item: T) {
        self.push_from(FIRST_CAPACITY, item);
    }

    fn push_from(&self, capacity: usize, item: T) {
        let new = || Box::new(Ring { items: ArrayQueue::new(capacity), larger: Self::default() });
        let Ring { items, larger } = &**self.0.get_or_init(new);
        let refused = if larger.0.get().is_some() { Err(item) } else { items.push(item) };
        if let Err(item) = refused {
            larger.push_from(capacity * GROWTH, item);
        }
    }

    pub(super) fn pop(&self) -> Option<T> {
        let Ring { items, larger } = &**self.0.get()?;
        // Read first: this ring could otherwise be found empty, and then fill up and overflow.
        let is_retired = larger.0.get().is_some();
        let item = if items.is_empty() { None } else { items.pop() };
        item.or_else(|| is_retired.then(|| larger.pop())?)
    }

    pub(super) fn len(&self) -> usize {
        self.0.get().map_or(0, |ring| ring.items.len() + ring.larger.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_its_order_while_it_grows() {
        for _ in 0..200 {
            let queue = Queue::default();
            std::thread::scope(|scope| {
                scope.spawn(|| (0..500).for_each(|item| queue.push(item)));
                let popped = std::iter::repeat_with(|| queue.pop()).flatten();
                assert!(popped.take(500).eq(0..500));
            });
            assert_eq!((queue.len(), queue.pop()), (0, None));
        }
    }
}
