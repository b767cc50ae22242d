//! Bytes that remember whether anything wrote them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, Result};

/// The widest access. None crosses a multiple of it, as accesses are aligned.
pub(crate) const GRANULE: usize = 16;

/// The bytes that an aligned access covers in its granule, one bit for each.
#[inline]
pub(crate) fn byte_mask(offset: usize, size: usize) -> u16 {
    (((1u32 << size) - 1) << (offset % GRANULE)) as u16
}

#[derive(Default)]
pub(crate) struct Storage {
    pub bytes: Vec<u8>,
    /// A bit for each byte, by granule.
    pub unwritten: Vec<u16>,
}

impl Storage {
    pub fn unwritten(bytes: usize) -> Self {
        let mut storage = Self::default();
        storage.grow(bytes);
        storage
    }

    /// Makes room for at least `bytes`. New ones are unwritten.
    pub fn grow(&mut self, bytes: usize) {
        if bytes > self.bytes.len() {
            self.bytes.resize(bytes, 0);
            self.unwritten.resize(bytes.div_ceil(GRANULE), u16::MAX);
        }
    }

    pub fn mark(&mut self, range: Range<usize>, written: bool) {
        let mut start = range.start;
        while start < range.end {
            let size = (GRANULE - start % GRANULE).min(range.end - start);
            let (flags, mask) = (&mut self.unwritten[start / GRANULE], byte_mask(start, size));
            *flags = if written { *flags & !mask } else { *flags | mask };
            start += size;
        }
    }
}

/// An allocation in the simulated card's global memory. Clones share it.
///
/// Its methods panic if a range passes its end.
#[derive(Clone)]
pub struct Memory(Arc<Mutex<Storage>>);

impl Memory {
    /// Zeros, which count as written.
    pub fn zeros(bytes: usize) -> Result<Self> {
        // Only `vec!` leaves the pages untouched until they are used, but it aborts if there is no room.
        Vec::<u8>::new().try_reserve_exact(bytes).map_err(|_| {
            Error::Invalid(format!("the host has no room for {bytes} bytes of the simulated card's memory"))
        })?;
        let storage = Storage { bytes: vec![0; bytes], unwritten: vec![0; bytes.div_ceil(GRANULE)] };
        Ok(Self(Arc::new(Mutex::new(storage))))
    }

    /// Copies out the bytes from `offset`.
    pub fn read(&self, offset: usize, destination: &mut [u8]) {
        destination.copy_from_slice(&self.lock().bytes[offset..][..destination.len()]);
    }

    /// Lends a range to `writer`, which must fill all of it.
    pub fn write<R>(&self, range: Range<usize>, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        let mut storage = self.lock();
        storage.mark(range.clone(), true);
        writer(&mut storage.bytes[range])
    }

    /// Makes it a mistake for a kernel to read the range before something writes it. The bytes stay.
    pub fn forget(&self, range: Range<usize>) {
        self.lock().mark(range, false);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Storage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Equal for clones, and the order in which a launch takes its locks.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
