//! Owning wrappers around the driver's handles.
//!
//! Each wrapper holds its [`Gpu`], so the context outlives it, and makes that context current before it
//! calls the driver, so it may be used from any thread.
#![allow(unsafe_code)]

/// Calls a driver function and turns its status into a result.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::status(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

mod context;
mod gpu;
mod graph;
mod guest;
mod memory;
mod partition;
mod peaks;
mod stream;
mod tensor_map;
mod transfer;

use cudarc::driver::sys::CUresult;
pub use gpu::Gpu;
pub use graph::{Function, Graph, GraphNode, KernelLaunch};
pub use guest::as_guest;
pub use memory::Memory;
pub use peaks::Peaks;
pub use tensor_map::{MapDimension, MapElement};
pub use transfer::Readback;

use crate::CudaError;

type Result<T> = std::result::Result<T, CudaError>;

fn status(call: &'static str, code: CUresult) -> Result<()> {
    code.result().map_err(|error| {
        let description = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        CudaError::Driver { call, cause: format!("{description} ({code:?})") }
    })
}

/// A handle of the driver's.
#[derive(Clone, Copy)]
struct Handle<T>(*mut T);

// SAFETY: the driver API is thread-safe, and a handle is never dereferenced on this side.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The handle that `create` writes.
    fn new(create: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<Self> {
        let mut raw = std::ptr::null_mut();
        create(&mut raw).map(|()| Self(raw))
    }
}
