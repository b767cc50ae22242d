//! Copies through page-locked memory, which overlap with the host's work.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::sys::CUevent_flags;
use rayon::prelude::*;

use super::stream::{Event, Pinned};
use super::{Gpu, Memory, Result};
use crate::CudaError;

/// Locking pages is slow, so the staging buffers are small: just large enough to run the link at full rate.
const PIECE_BYTES: usize = 2 << 20;
/// One core fills a buffer from mapped pages at a fraction of the link's rate.
const MOST_WORKERS: usize = 12;

/// A page-locked buffer, and the event after which no copy uses it.
struct Staging {
    buffer: Pinned,
    idle: Event,
}

impl Staging {
    fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let idle = Event::new(gpu.context(), CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(Self { buffer: Pinned::new(gpu.context(), bytes)?, idle })
    }

    fn wait(&mut self) -> Result<&mut [u8]> {
        self.idle.synchronize()?;
        // SAFETY: the buffer is initialized and no copy is in flight. The next one needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.buffer.start(), self.buffer.bytes) })
    }
}

impl Memory {
    /// Fills `ranges` from several threads, and waits until all is there.
    /// `produce(index, offset, piece)` writes the bytes that start `offset` into range `index`.
    pub fn upload<E: From<CudaError> + Send>(
        &self,
        ranges: &[Range<usize>],
        produce: impl Fn(usize, usize, &mut [u8]) -> std::result::Result<(), E> + Sync,
    ) -> std::result::Result<(), E> {
        let pieces: Vec<(usize, usize)> = (ranges.iter().enumerate())
            .flat_map(|(index, range)| {
                (0..range.len()).step_by(PIECE_BYTES).map(move |offset| (index, offset))
            })
            .collect();
        let next_piece = AtomicUsize::new(0);
        self.gpu().synchronize()?;
        (0..pieces.len().min(MOST_WORKERS).min(rayon::current_num_threads())).into_par_iter().try_for_each(
            |_| {
                let stream = self.gpu().stream().sibling()?;
                let mut staging = Staging::new(self.gpu(), PIECE_BYTES)?;
                while let Some(&(index, offset)) = pieces.get(next_piece.fetch_add(1, Ordering::Relaxed)) {
                    let bytes = PIECE_BYTES.min(ranges[index].len() - offset);
                    let address = self.span(ranges[index].start + offset, bytes)?;
                    let piece = &mut staging.wait()?[..bytes];
                    produce(index, offset, piece)?;
                    // SAFETY: the range is inside the allocation, and the buffer is left alone until `idle`.
                    unsafe {
                        driver!(cuMemcpyHtoDAsync_v2(address, piece.as_ptr().cast(), bytes, stream.enter()?))
                    }?;
                    staging.idle.record(&stream)?;
                }
                Ok(stream.synchronize()?)
            },
        )
    }
}

/// Reads a fixed number of bytes back, without waiting for work that is queued after the read.
pub struct Readback {
    gpu: Gpu,
    staging: Staging,
}

impl Gpu {
    /// Prepares to read `bytes` bytes at a time.
    pub fn readback(&self, bytes: usize) -> Result<Readback> {
        Ok(Readback { gpu: self.clone(), staging: Staging::new(self, bytes)? })
    }
}

impl Readback {
    /// Queues the copy.
    pub fn start(&mut self, source: &Memory, offset: usize) -> Result<()> {
        let (buffer, stream) = (&self.staging.buffer, source.gpu().stream());
        let address = source.span(offset, buffer.bytes)?;
        // SAFETY: both ranges are inside their allocations, and the buffer is not read before `idle`.
        unsafe {
            driver!(cuMemcpyDtoHAsync_v2(buffer.start().cast(), address, buffer.bytes, stream.enter()?))
        }?;
        self.staging.idle.record(stream)
    }

    /// Whether the copy has ended.
    pub fn is_ready(&self) -> Result<bool> {
        self.staging.idle.has_happened()
    }

    /// Waits for the copy, and raises any fault that a kernel has reported.
    pub fn wait(&mut self) -> Result<&[u8]> {
        let bytes = self.staging.wait()?;
        self.gpu.raise_faults()?;
        Ok(bytes)
    }
}
