//! From a k-mer to its shard and its bits. `kmers.cu` mirrors it.

use raddle_core::{Result, mix_bits, require};
use serde::{Deserialize, Serialize};

use crate::tables::filters::blocks::Block;
use crate::tables::filters::sizing::expected;
use crate::tables::scaled;

const LONGEST: usize = 64;
/// The most m-mers in a k-mer, and the most s-mers.
const MOST_MINIMIZERS: usize = 16;
const MOST_PARTS: usize = 4;

/// The letters of a sequence, in either case. A window with any other byte is no k-mer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Alphabet {
    /// A, C, G and T, and U as T.
    #[default]
    Dna,
    /// The 22 amino acids: every letter but B, J, X and Z.
    Protein,
}

impl Alphabet {
    /// A bit for each of its letters, from A.
    pub(super) const fn letters(self) -> u32 {
        match self {
            Self::Dna => 1 | 1 << 2 | 1 << 6 | 1 << 19 | 1 << 20,
            Self::Protein => (1 << 26) - 1 - (1 << 1 | 1 << 9 | 1 << 23 | 1 << 25),
        }
    }

    /// The bits of a code.
    pub(super) const fn planes(self) -> usize {
        if matches!(self, Self::Dna) { 2 } else { 5 }
    }

    /// For DNA, the codes of a base and of its complement differ in the second bit.
    #[inline(always)]
    pub(super) fn code(self, byte: u8) -> Option<u8> {
        let letter = (byte & 0xdf).wrapping_sub(b'A');
        (letter < 26 && self.letters() >> letter & 1 != 0).then_some(if self == Self::Dna {
            byte >> 1 & 3
        } else {
            letter
        })
    }
}

/// Each bit of up to 64 codes, with the first code lowest.
pub type Planes = [u64; 5];

/// A k-mer's shard is chosen by the least hash of its m-mers, and holds four bits for each of its s-mers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Scheme {
    pub k: usize,
    pub m: usize,
    pub s: usize,
    pub alphabet: Alphabet,
    /// Whether a k-mer and its reverse complement are the same.
    pub canonical: bool,
}

impl Scheme {
    pub fn new(k: usize, alphabet: Alphabet, canonical: bool, capacity: usize) -> Result<Self> {
        require!((1..=LONGEST).contains(&k), "k is {k}, but must be 1 to {LONGEST}");
        // Shorter m-mers and s-mers would recur by chance, and crowd some shards or match unrelated k-mers.
        let rare =
            (capacity.max(1).ilog2() as usize + 9).div_ceil(if alphabet == Alphabet::Dna { 2 } else { 4 });
        let m = rare.max((k + 1).saturating_sub(MOST_MINIMIZERS)).min(k);
        Self { k, m, s: m.max((k + 1).saturating_sub(MOST_PARTS)), alphabet, canonical }.validated()
    }

    pub fn validated(self) -> Result<Self> {
        let Self { k, m, s, .. } = self;
        let is_ordered = 1 <= m && m <= s && s <= k && k <= LONGEST;
        require!(
            is_ordered && k - m < MOST_MINIMIZERS && k - s < MOST_PARTS,
            "k = {k}, m = {m} and s = {s} do not fit"
        );
        require!(!self.canonical || self.alphabet == Alphabet::Dna, "only DNA has canonical k-mers");
        Ok(self)
    }

    /// A bound on the share of unrelated k-mers that are reported. It takes every run of k-mers that share a
    /// minimizer to be as long as one can be, which makes shards more uneven than they are.
    pub fn rate(&self, kmers_a_shard: f64) -> f64 {
        let (run, parts) = ((self.k - self.m + 1) as f64, (self.k - self.s + 1) as f64);
        let bits_a_run = run + (parts - 1.0) * 2.0 * run / (run + 1.0);
        expected(kmers_a_shard / run, |runs| {
            (1.0 - (63.0f64 / 64.0).powf(runs * bits_a_run)).powf(4.0 * parts)
        })
    }

    /// The hash of the first `length` codes. A long stretch is its first 32 and its last 32, which a reverse
    /// complement only swaps.
    #[inline(always)]
    pub fn hash(&self, planes: &Planes, length: usize) -> u64 {
        let short = |skipped: usize, length: usize| {
            let plane = |index: usize| (planes[index] >> skipped) as u32 & u32::MAX >> (32 - length);
            let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
            let reversed = |plane: u32| plane.reverse_bits() >> (32 - length);
            let forwards = pair(plane(0), plane(1));
            let key = match self.alphabet {
                Alphabet::Protein => {
                    mix_bits(mix_bits(forwards).wrapping_add(pair(plane(2), plane(3)))) ^ u64::from(plane(4))
                }
                Alphabet::Dna if self.canonical => {
                    forwards.min(pair(reversed(plane(0)), reversed(!plane(1))))
                }
                Alphabet::Dna => forwards,
            };
            // Multiply-shift hashing, whose upper half is universal. A full mix would bound a GPU's queries.
            let low = (key & 0xffff_ffff).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            low.wrapping_add((key >> 32).wrapping_mul(0x94d0_49bb_1331_11eb))
                .wrapping_add(0x9e37_79b9_7f4a_7c15)
        };
        if length <= 32 {
            short(0, length)
        } else {
            mix_bits(short(0, 32)).wrapping_add(mix_bits(short(length - 32, 32)))
        }
    }
}

/// The least of some hashes is small, so it is spread out again.
#[inline(always)]
pub fn shard(minimizer: u64, shards: usize) -> usize {
    scaled(minimizer.wrapping_mul(0x9e37_79b9_7f4a_7c15), shards)
}

/// The bits of s-mers with these hashes.
#[inline(always)]
pub fn bits(hashes: impl Iterator<Item = u64>) -> Block {
    hashes.fold([0; 4], |bits, hash| {
        std::array::from_fn(|word| bits[word] | 1 << (hash >> (32 + 8 * word) & 63))
    })
}
