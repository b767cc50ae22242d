//! Parts of a card's SMs, as green contexts.

use std::sync::Arc;

use cudarc::driver::sys;

use super::context::Context;
use super::{Handle, Result};
use crate::CudaError;

/// The first driver that can make a stream in a green context.
const OLDEST_DRIVER: u32 = 12_050;

/// Some of a card's SMs. It shares memory and kernels with the primary context.
pub(super) struct Partition {
    context: Arc<Context>,
    pub raw: Handle<sys::CUgreenCtx_st>,
    pub sm_count: usize,
}

impl Partition {
    /// A part with at least `sm_count` SMs, and the rest of the card.
    pub fn split(context: &Arc<Context>, sm_count: usize) -> Result<[Self; 2]> {
        if context.driver_version < OLDEST_DRIVER {
            return Err(CudaError::Invalid(
                "dividing a GPU's SMs needs a driver for CUDA 12.5 or later".into(),
            ));
        }
        context.enter()?;
        // SAFETY: zeros are a valid, empty resource.
        let [mut whole, mut part, mut rest]: [sys::CUdevResource; 3] = unsafe { std::mem::zeroed() };
        let mut groups = 1;
        // SAFETY: the driver has these functions, and the pointers are to live locals.
        unsafe {
            driver!(cuDeviceGetDevResource(
                context.device,
                &mut whole,
                sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM
            ))?;
            driver!(cuDevSmResourceSplitByCount(
                &mut part,
                &mut groups,
                &whole,
                &mut rest,
                0,
                sm_count as u32
            ))?;
        }
        Ok([Self::new(context, part)?, Self::new(context, rest)?])
    }

    fn new(context: &Arc<Context>, mut resource: sys::CUdevResource) -> Result<Self> {
        let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
        // SAFETY: the resource came from a split of SMs, or is all zeros, which the driver refuses.
        unsafe {
            let description = Handle::new(|raw| driver!(cuDevResourceGenerateDesc(raw, &mut resource, 1)))?;
            let raw =
                Handle::new(|raw| driver!(cuGreenCtxCreate(raw, description.0, context.device, flags)))?;
            Ok(Self {
                context: context.clone(),
                raw,
                sm_count: resource.__bindgen_anon_1.sm.smCount as usize,
            })
        }
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        // SAFETY: each of its streams holds it, so they are gone.
        self.context.release(|| unsafe { driver!(cuGreenCtxDestroy(self.raw.0)) });
    }
}
