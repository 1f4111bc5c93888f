//! Constant-time allocation of ranges, by two-level segregated fit.
//!
//! Free blocks are listed by size class, eight classes to each power of two, and two bitmaps find
//! the first class that fits. A freed block merges with its neighbours at once, so memory moves
//! freely between classes. The bookkeeping lives outside the pool, where no peer can see it.

/// Blocks start on a cache line and cover whole ones.
pub(crate) const GRANULE: usize = 64;
const CLASS_BITS: u32 = 3;
const CLASSES: usize = 1 << CLASS_BITS;
const LEVELS: usize = 32;
const NONE: u32 = u32::MAX;
const UNLISTED: u32 = NONE - 1;
/// Blocks under 1 MiB are cut from the top of a free block and larger ones from the bottom, so
/// that a long-lived small buffer does not split the room that large ones need.
const LARGE_GRANULES: u32 = (1 << 20) / GRANULE as u32;

/// Records beyond these take memory only once that many buffers are in use at a time.
const TOUCHED_AT_FIRST: usize = 8192;

#[derive(Clone, Copy)]
struct Block {
    start: u32,
    granules: u32,
    /// Neighbours by address.
    below: u32,
    above: u32,
    /// Neighbours in the class's free list. `previous` is `UNLISTED` unless the block is free, and
    /// `next` also links the records that are not in use.
    previous: u32,
    next: u32,
}

impl Block {
    fn is_free(&self) -> bool {
        self.previous != UNLISTED
    }
}

pub(crate) struct Allocator {
    /// It has the capacity for all that there can be.
    blocks: Vec<Block>,
    first_unused: u32,
    heads: [u32; LEVELS * CLASSES],
    levels_in_use: u32,
    classes_in_use: [u8; LEVELS],
    allocations_left: usize,
    free_granules: usize,
}

impl Allocator {
    pub(crate) fn new(granules: u32, max_allocations: usize) -> Self {
        let whole =
            Block { start: 0, granules, below: NONE, above: NONE, previous: UNLISTED, next: NONE };
        // Free blocks never touch, so there is at most one more of them than of allocations.
        let count = 2 * max_allocations + 1;
        let mut blocks = Vec::with_capacity(count);
        blocks.extend((1..=count.min(TOUCHED_AT_FIRST) as u32).map(|next| Block { next, ..whole }));
        let mut allocator = Self {
            blocks,
            first_unused: 1,
            heads: [NONE; LEVELS * CLASSES],
            levels_in_use: 0,
            classes_in_use: [0; LEVELS],
            allocations_left: max_allocations,
            free_granules: granules as usize,
        };
        allocator.list(0);
        allocator
    }

    /// Block numbers are below this.
    pub(crate) fn block_count(&self) -> usize {
        self.blocks.capacity()
    }

    pub(crate) fn free_bytes(&self) -> usize {
        self.free_granules * GRANULE
    }

    /// Returns the block's number and its offset in bytes.
    pub(crate) fn allocate(&mut self, len: usize) -> Option<(u32, usize)> {
        let granules = u32::try_from(len.div_ceil(GRANULE).max(1)).ok()?;
        if self.allocations_left == 0 {
            return None;
        }
        let mut id = self.find(granules)?;
        self.unlist(id);
        let spare = self.block(id).granules - granules;
        if spare > 0 && granules >= LARGE_GRANULES {
            let rest = self.split(id, granules);
            self.list(rest);
        } else if spare > 0 {
            let rest = id;
            id = self.split(rest, spare);
            self.list(rest);
        }
        self.allocations_left -= 1;
        self.free_granules -= granules as usize;
        Some((id, self.block(id).start as usize * GRANULE))
    }

    /// A block's offset in bytes, if it is just what an allocation of `len` would be given.
    #[inline]
    pub(crate) fn offset_if_sized_for(&self, id: u32, len: usize) -> Option<usize> {
        let Block { start, granules, .. } = self.blocks[id as usize];
        (granules as usize == len.div_ceil(GRANULE)).then_some(start as usize * GRANULE)
    }

    pub(crate) fn release(&mut self, mut id: u32) {
        let Block { below, above, granules, .. } = *self.block(id);
        assert!(!self.block(id).is_free(), "a block was released twice");
        self.allocations_left += 1;
        self.free_granules += granules as usize;
        if above != NONE && self.block(above).is_free() {
            self.unlist(above);
            self.absorb_above(id);
        }
        if below != NONE && self.block(below).is_free() {
            self.unlist(below);
            self.absorb_above(below);
            id = below;
        }
        self.list(id);
    }

    fn find(&self, granules: u32) -> Option<u32> {
        // The request's own class holds blocks on both sides of its size, so try only its head.
        let own = class_of(granules);
        let head = self.heads[own];
        if head != NONE && self.blocks[head as usize].granules >= granules {
            return Some(head);
        }
        let (mut level, class) = ((own + 1) / CLASSES, (own + 1) % CLASSES);
        let mut classes = self.classes_in_use[level] & (u8::MAX << class);
        if classes == 0 {
            let levels = self.levels_in_use & (u32::MAX << (level + 1));
            level = levels.trailing_zeros() as usize;
            classes = *self.classes_in_use.get(level)?;
        }
        Some(self.heads[level * CLASSES + classes.trailing_zeros() as usize])
    }

    /// Shortens a block to `keep` granules, and returns a new one for the rest.
    fn split(&mut self, id: u32, keep: u32) -> u32 {
        let upper = self.first_unused;
        if upper as usize == self.blocks.len() {
            self.blocks.push(Block { next: upper + 1, ..self.blocks[0] });
        }
        self.first_unused = self.block(upper).next;
        let whole = *self.block(id);
        *self.block(upper) = Block {
            start: whole.start + keep,
            granules: whole.granules - keep,
            below: id,
            ..whole
        };
        if whole.above != NONE {
            self.block(whole.above).below = upper;
        }
        *self.block(id) = Block { granules: keep, above: upper, ..whole };
        upper
    }

    fn absorb_above(&mut self, id: u32) {
        let upper = self.block(id).above;
        let Block { granules, above, .. } = *self.block(upper);
        self.block(id).granules += granules;
        self.block(id).above = above;
        if above != NONE {
            self.block(above).below = id;
        }
        self.block(upper).next = std::mem::replace(&mut self.first_unused, upper);
    }

    fn list(&mut self, id: u32) {
        let class = class_of(self.block(id).granules);
        let next = std::mem::replace(&mut self.heads[class], id);
        let block = self.block(id);
        (block.previous, block.next) = (NONE, next);
        if next != NONE {
            self.block(next).previous = id;
        }
        self.classes_in_use[class / CLASSES] |= 1 << (class % CLASSES);
        self.levels_in_use |= 1 << (class / CLASSES);
    }

    fn unlist(&mut self, id: u32) {
        let Block { previous, next, granules, .. } = *self.block(id);
        self.block(id).previous = UNLISTED;
        if next != NONE {
            self.block(next).previous = previous;
        }
        if previous != NONE {
            self.block(previous).next = next;
            return;
        }
        let class = class_of(granules);
        self.heads[class] = next;
        if next == NONE {
            self.classes_in_use[class / CLASSES] &= !(1 << (class % CLASSES));
            if self.classes_in_use[class / CLASSES] == 0 {
                self.levels_in_use &= !(1 << (class / CLASSES));
            }
        }
    }

    fn block(&mut self, id: u32) -> &mut Block {
        &mut self.blocks[id as usize]
    }
}

fn class_of(granules: u32) -> usize {
    let shift = granules.ilog2().saturating_sub(CLASS_BITS);
    shift as usize * CLASSES + (granules >> shift) as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOTAL: usize = 8 << 20;

    proptest! {
        #[test]
        fn blocks_never_overlap_and_all_memory_comes_back(
            steps in prop::collection::vec((0..23_u32, any::<usize>(), any::<bool>()), 1..400),
        ) {
            let mut allocator = Allocator::new((TOTAL / GRANULE) as u32, 64);
            let mut live: Vec<(u32, std::ops::Range<usize>)> = Vec::new();
            for (magnitude, random, release) in steps {
                if release && !live.is_empty() {
                    allocator.release(live.swap_remove(random % live.len()).0);
                } else if let len = random % (1 << magnitude)
                    && let Some((id, start)) = allocator.allocate(len)
                {
                    let end = start + len.max(1);
                    prop_assert!(end <= TOTAL && start.is_multiple_of(GRANULE));
                    prop_assert!(live.iter().all(|(_, other)| end <= other.start || other.end <= start));
                    live.push((id, start..end));
                }
            }
            for (id, _) in live {
                allocator.release(id);
            }
            prop_assert_eq!(allocator.free_bytes(), TOTAL);
            prop_assert!(allocator.allocate(TOTAL).is_some());
        }
    }

    #[test]
    fn the_worst_fragmentation_does_not_run_out_of_blocks() {
        let mut allocator = Allocator::new(1000, 8);
        let mut held = Vec::new();
        for round in 1..8 {
            let gap = allocator.allocate(round * GRANULE).unwrap().0;
            held.push(allocator.allocate(round * GRANULE).unwrap());
            allocator.release(gap);
        }
        assert!(allocator.allocate(100 * GRANULE).is_some());
        assert!(allocator.allocate(1).is_none(), "the eighth allocation was the last");
    }
}
