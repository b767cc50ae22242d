//! Device memory, and copies that are ordered with the card's queue.

use std::ops::Range;

use cudarc::driver::sys;

use super::stream::Pinned;
use super::{Gpu, Result, status};
use crate::CudaError;

/// An allocation on a card.
pub struct Memory {
    gpu: Gpu,
    address: sys::CUdeviceptr,
    bytes: usize,
    owner: Owner,
}

/// Who frees an allocation.
enum Owner {
    Driver,
    Host(#[expect(dead_code, reason = "it is only held")] Pinned),
    Lender,
}

impl Gpu {
    /// Allocates memory with undefined contents.
    pub fn allocate(&self, bytes: usize) -> Result<Memory> {
        if bytes == 0 {
            // Most single calls have an empty arena, and the driver would take longer over it than they run.
            return Ok(Memory { gpu: self.clone(), address: 0, bytes, owner: Owner::Lender });
        }
        self.context().enter()?;
        let mut address = 0;
        // SAFETY: the context is current, and the pointer is to a live local.
        let code = unsafe { sys::cuMemAlloc_v2(&mut address, bytes) };
        if code != sys::CUresult::CUDA_SUCCESS
            && let (free, total) = self.memory()?
            && (code == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY || bytes > total)
        {
            return Err(CudaError::OutOfMemory { needed: bytes, free, total });
        }
        status("cuMemAlloc", code).map(|()| Memory {
            gpu: self.clone(),
            address,
            bytes,
            owner: Owner::Driver,
        })
    }

    /// Allocates zeros in page-locked host memory, which kernels reach across the bus.
    pub fn allocate_on_host(&self, bytes: usize) -> Result<Memory> {
        let pinned = Pinned::new(self.context(), bytes)?;
        // With unified addressing, which every supported card has, both sides use the same address.
        Ok(Memory { gpu: self.clone(), address: pinned.start() as u64, bytes, owner: Owner::Host(pinned) })
    }

    /// Another library's memory on this card, which is not freed here.
    ///
    /// # Safety
    /// The range stays allocated for as long as the result lives, and as queued work uses it.
    pub unsafe fn borrow(&self, address: u64, bytes: usize) -> Memory {
        Memory { gpu: self.clone(), address, bytes, owner: Owner::Lender }
    }
}

impl Memory {
    /// The card that holds it.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address of `bytes` bytes at `offset`, if they are all inside.
    pub(super) fn span(&self, offset: usize, bytes: usize) -> Result<u64> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes) {
            let size = self.bytes;
            return Err(CudaError::Invalid(format!(
                "{bytes} bytes at {offset} pass an allocation of {size}"
            )));
        }
        Ok(self.address + offset as u64)
    }

    /// Queues setting a range to `byte`.
    pub fn fill(&self, range: Range<usize>, byte: u8) -> Result<()> {
        let address = self.span(range.start, range.len())?;
        if range.is_empty() {
            return Ok(());
        }
        // SAFETY: the range is inside the allocation.
        unsafe { driver!(cuMemsetD8Async(address, byte, range.len(), self.gpu.stream().enter()?)) }
    }

    /// Queues a copy from the host, with no wait for the work before it.
    pub fn write(&self, offset: usize, source: &[u8]) -> Result<()> {
        // Up to this much travels in the queue itself. For more, the driver may wait.
        const INLINE_BYTES: usize = 64 << 10;
        let (start, stream) = (self.span(offset, source.len())?, self.gpu.stream().enter()?);
        for (piece, address) in source.chunks(INLINE_BYTES).zip((start..).step_by(INLINE_BYTES)) {
            // SAFETY: the range is inside the allocation. The driver has staged pageable memory by the time
            // that it returns, so the borrow may end then.
            unsafe { driver!(cuMemcpyHtoDAsync_v2(address, piece.as_ptr().cast(), piece.len(), stream)) }?;
        }
        Ok(())
    }

    /// Queues a copy of a range of `source`. If that belongs to another queue or card, it waits for both.
    pub fn copy_from(&self, offset: usize, source: &Memory, range: Range<usize>) -> Result<()> {
        let (to, from) = (self.span(offset, range.len())?, source.span(range.start, range.len())?);
        if range.is_empty() {
            return Ok(());
        }
        let crosses = self.gpu != source.gpu;
        if crosses {
            source.gpu.synchronize()?;
        }
        // SAFETY: both ranges are inside their allocations. With unified addressing, the driver finds their cards.
        unsafe { driver!(cuMemcpyAsync(to, from, range.len(), self.gpu.stream().enter()?)) }?;
        // The source's queue does not know of this copy, and could write or free the range under it.
        if crosses { self.gpu.synchronize() } else { Ok(()) }
    }

    /// Copies to the host, after all queued work.
    pub fn read(&self, offset: usize, destination: &mut [u8]) -> Result<()> {
        let (address, bytes) = (self.span(offset, destination.len())?, destination.len());
        if bytes == 0 {
            return self.gpu.synchronize();
        }
        let stream = self.gpu.stream().enter()?;
        // SAFETY: the range is inside the allocation, and the borrow lasts until the wait below.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(destination.as_mut_ptr().cast(), address, bytes, stream)) }?;
        self.gpu.synchronize()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !matches!(self.owner, Owner::Driver) {
            return;
        }
        self.gpu.context().release(|| {
            self.gpu.stream().synchronize()?;
            // SAFETY: the allocation is live, and no queued work is left that could use it.
            unsafe { driver!(cuMemFree_v2(self.address)) }
        });
    }
}
