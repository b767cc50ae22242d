//! Hash tables and filters, with bulk calls on tensors.
//!
//! A call's tensors are on the table's device, and it waits for its result.

mod file;
mod filters;
mod hashing;
mod kmers;
mod lists;
mod maps;

pub use filters::{BloomFilter, CuckooFilter};
pub(crate) use filters::{BloomInsert, CuckooChange, Query};
pub(crate) use hashing::{Claim, Find, Items, Remove, Settle};
pub use kmers::{Alphabet, KmerFilter, KmerOptions};
pub(crate) use kmers::{KmerInsert, KmerQuery};
pub use lists::MultiMap;
pub(crate) use lists::{Gather, Link, Offsets};
pub use maps::{Counter, HashMap, HashSet};
use raddle_core::{DType, Error, Input, Result, Spec, Tensor, invalid};
use raddle_cuda::CudaError;

const MOST_CAPACITY: usize = 1 << 40;
/// Small calls stay on one thread.
const KEYS_A_TASK: usize = 1 << 12;

const BUCKETS: raddle_core::Source = source!("buckets.cuh");

/// The threads for `each_key`. A block lasts as long as its longest search, which evens out over several keys.
fn key_threads(keys: usize) -> usize {
    keys.div_ceil((keys >> 20).clamp(2, 16))
}

/// A number below `count`, from the high bits of a hash.
#[inline(always)]
fn scaled(hash: u64, count: usize) -> usize {
    ((u128::from(hash) * count as u128) >> 64) as usize
}

/// The word that holds a value's bits.
fn unsigned(dtype: DType) -> Result<DType> {
    match dtype.size() {
        4 => Ok(DType::U32),
        8 => Ok(DType::U64),
        _ => Err(invalid!("values must have 32 or 64 bits, and {dtype} does not")),
    }
}

/// The same bits as another type of their size.
fn retyped(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor.view(0, Spec::new(dtype, tensor.spec().shape()))
}

/// Says what it was that found no memory.
fn needing_room<T>(subject: impl FnOnce() -> String, result: Result<T>) -> Result<T> {
    result.map_err(|error| match error {
        Error::HostMemory { .. } | Error::NoRoom(_) | Error::Cuda(CudaError::OutOfMemory { .. }) => {
            Error::NoRoom(format!("{} failed: {error}", subject()))
        }
        other => other,
    })
}

/// A host operand of keys or values, widened as a kernel widens them.
#[derive(Clone, Copy)]
enum Integers<'a> {
    I32(&'a [i32]),
    U32(&'a [u32]),
    U64(&'a [u64]),
}

impl<'a> Integers<'a> {
    fn of(input: Input<'a>) -> Result<Self> {
        match input.dtype() {
            DType::I32 => input.slice().map(Self::I32),
            DType::U32 => input.slice().map(Self::U32),
            DType::I64 => input.slice::<i64>().map(|values| Self::U64(bytemuck::cast_slice(values))),
            _ => input.slice().map(Self::U64),
        }
    }

    #[inline(always)]
    fn get(self, index: usize) -> u64 {
        match self {
            Self::I32(values) => values[index] as u64,
            Self::U32(values) => values[index].into(),
            Self::U64(values) => values[index],
        }
    }
}
