//! Queues, the events that mark places in them, and the host memory that they can copy from.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;

use super::context::Context;
use super::partition::Partition;
use super::{Handle, Result};

pub(super) struct Stream {
    pub context: Arc<Context>,
    raw: Handle<sys::CUstream_st>,
    partition: Option<Arc<Partition>>,
}

impl Stream {
    pub fn new(context: &Arc<Context>, partition: Option<Arc<Partition>>) -> Result<Self> {
        context.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the context is current, and the partition is live.
        let raw = Handle::new(|raw| unsafe {
            match &partition {
                Some(partition) => driver!(cuGreenCtxStreamCreate(raw, partition.raw.0, flags, 0)),
                None => driver!(cuStreamCreate(raw, flags)),
            }
        })?;
        Ok(Self { context: context.clone(), raw, partition })
    }

    /// Another stream on the same SMs.
    pub fn sibling(&self) -> Result<Self> {
        Self::new(&self.context, self.partition.clone())
    }

    /// The handle, with its context made current.
    pub fn enter(&self) -> Result<sys::CUstream> {
        self.context.enter().map(|()| self.raw.0)
    }

    /// Holds back what is queued from here on until the event's latest record has happened.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { driver!(cuStreamWaitEvent(self.enter()?, event.raw.0, 0)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamSynchronize(self.enter()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and the driver defers this until its work has ended.
        self.context.release(|| unsafe { driver!(cuStreamDestroy_v2(self.raw.0)) });
    }
}

pub(super) struct Event {
    context: Arc<Context>,
    raw: Handle<sys::CUevent_st>,
}

impl Event {
    pub fn new(context: &Arc<Context>, flags: sys::CUevent_flags) -> Result<Self> {
        context.enter()?;
        // SAFETY: the context is current.
        let raw = Handle::new(|raw| unsafe { driver!(cuEventCreate(raw, flags as u32)) })?;
        Ok(Self { context: context.clone(), raw })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { driver!(cuEventRecord(self.raw.0, stream.enter()?)) }
    }

    /// Waits for the latest record; with none, returns at once.
    pub fn synchronize(&self) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the event is live.
        unsafe { driver!(cuEventSynchronize(self.raw.0)) }
    }

    pub fn has_happened(&self) -> Result<bool> {
        self.context.enter()?;
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.raw.0) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => super::status("cuEventQuery", code).map(|()| true),
        }
    }

    pub fn milliseconds_since(&self, start: &Event) -> Result<f32> {
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is to a live local.
        unsafe { driver!(cuEventElapsedTime(&mut milliseconds, start.raw.0, self.raw.0)) }?;
        Ok(milliseconds)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is not used again.
        self.context.release(|| unsafe { driver!(cuEventDestroy_v2(self.raw.0)) });
    }
}

/// Page-locked host memory, zeroed. With unified addressing, kernels reach it at the same address.
pub(super) struct Pinned {
    context: Arc<Context>,
    raw: Handle<c_void>,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        context.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current.
        let raw = Handle::new(|raw| unsafe { driver!(cuMemHostAlloc(raw, bytes.max(1), flags)) })?;
        // SAFETY: the allocation has this size, and nothing else knows of it yet.
        unsafe { raw.0.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), raw, bytes })
    }

    pub fn start(&self) -> *mut u8 {
        self.raw.0.cast()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the wait ends every copy and kernel that could still touch the memory.
        self.context.release(|| unsafe {
            driver!(cuCtxSynchronize())?;
            driver!(cuMemFreeHost(self.raw.0))
        });
    }
}
