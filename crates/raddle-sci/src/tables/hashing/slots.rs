//! A hash table's memory, and the probing that every table shares. `slots.cuh` mirrors it.

use std::ops::Range;

use raddle_core::{Arg, DType, Element, Launch, Operands, Result, Source, mix_bits, require};

use crate::launch::{GRID, over};
use crate::tables::BUCKETS;
use crate::tables::scaled;

/// What memory delivers in one access.
pub const BUCKET_BYTES: usize = 64;
/// A key is in one of its first so many buckets, or in none.
const MOST_PROBES: usize = 256;
pub const WORDS: &[DType] = &[DType::U32, DType::U64];
/// A slot that never had a key, which ends a search.
pub const EMPTY: u64 = 0;

/// What a claim did for a key. A place is its slot times 4, plus this.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Found,
    TookEmpty,
    TookRemoved,
    Failed,
}

/// The slot of a key, or else the first free one on its way.
pub type Search = std::result::Result<usize, Option<usize>>;

pub trait Word: Element + Into<u64> {
    /// A slot whose key was removed.
    const REMOVED: u64;
    fn cut(wide: u64) -> Self;
}

impl Word for u32 {
    const REMOVED: u64 = Self::MAX as u64;
    fn cut(wide: u64) -> Self {
        wide as Self
    }
}

impl Word for u64 {
    const REMOVED: u64 = Self::MAX;
    fn cut(wide: u64) -> Self {
        wide
    }
}

/// Slots of a key and perhaps a value, in a prime number of buckets that double hashing walks.
///
/// The keys that look like an empty or a removed slot are 1 and 2 in one more bucket. A free slot's value is 0.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub word: DType,
    /// Words in a slot.
    pub stride: usize,
    pub buckets: usize,
}

impl Slots {
    /// The layout of a call's `table`, whose words must hold the other operands.
    pub fn of(inputs: &Operands, has_values: bool) -> Result<Self> {
        let table = inputs.spec("table")?;
        let is_whole = table.bytes().is_multiple_of(BUCKET_BYTES) && table.bytes() >= 3 * BUCKET_BYTES;
        require!(is_whole, "`table` is {table}, but must be three or more buckets of {BUCKET_BYTES} bytes");
        let slots = Self {
            word: table.dtype(),
            stride: 1 + usize::from(has_values),
            buckets: table.bytes() / BUCKET_BYTES - 1,
        };
        require!(has_values || !inputs.has("values"), "a table of keys takes no `values`");
        for name in ["keys", "values"] {
            require!(
                inputs.dtype(name).map_or(0, DType::size) <= slots.word.size(),
                "`{name}` are wider than `table`"
            );
        }
        Ok(slots)
    }

    pub fn in_a_bucket(self) -> usize {
        BUCKET_BYTES / self.word.size() / self.stride
    }

    /// With those of the extra bucket.
    pub fn count(self) -> usize {
        (self.buckets + 1) * self.in_a_bucket()
    }

    /// What stands for `key` in a slot, and the slots of each bucket that it may be in.
    #[inline(always)]
    fn probes<W: Word>(self, key: u64) -> (u64, impl Iterator<Item = Range<usize>> + Clone) {
        let (hash, size) = (mix_bits(key), (BUCKET_BYTES / size_of::<W>()) >> (self.stride - 1));
        let (stored, first, probes) = match key {
            _ if key == EMPTY || key == W::REMOVED => (1 + (key & 1), self.buckets, 1),
            _ => (key, scaled(hash, self.buckets), self.buckets.min(MOST_PROBES)),
        };
        let step = 1 + scaled(mix_bits(hash), self.buckets - 1);
        let next =
            move |bucket: &usize| Some((bucket + step).checked_sub(self.buckets).unwrap_or(bucket + step));
        (
            stored,
            std::iter::successors(Some(first), next)
                .take(probes)
                .map(move |bucket| bucket * size..(bucket + 1) * size),
        )
    }

    /// The key in a slot that is in use.
    pub fn key<W: Word>(self, table: &[W], slot: usize) -> Option<u64> {
        let stored = Some(table[slot * self.stride].into()).filter(|&it| it != EMPTY && it != W::REMOVED)?;
        Some(if slot < self.buckets * self.in_a_bucket() {
            stored
        } else if stored == 1 {
            EMPTY
        } else {
            W::REMOVED
        })
    }

    /// Also gives what stands for `key` in a slot.
    #[inline(always)]
    pub fn search<W: Word>(self, table: &[W], key: u64) -> (Search, u64) {
        let ((stored, buckets), mut free) = (self.probes::<W>(key), None);
        for slot in buckets.flatten() {
            match table[slot * self.stride].into() {
                held if held == stored => return (Ok(slot), stored),
                EMPTY => return (Err(free.or(Some(slot))), stored),
                held if held == W::REMOVED => free = free.or(Some(slot)),
                _ => {}
            }
        }
        (Err(free), stored)
    }

    /// A launch whose first parameter is the `Table`, for keys and values of these types.
    pub fn launch(
        self,
        items: usize,
        source: Source,
        entry: &'static str,
        [key, value]: [DType; 2],
    ) -> Launch {
        const HEADERS: &[Source] = &[GRID, BUCKETS, source!("slots.cuh")];
        (over(items, source, entry).headers(HEADERS))
            .define("WORD", self.word)
            .define("STRIDE", self.stride)
            .define("MOST_PROBES", MOST_PROBES)
            .define("KEY", key)
            .define("VALUE", value)
            .args([Arg::Struct(vec![Arg::Operand("table"), Arg::Long(self.buckets)])])
    }
}
