//! Loaded kernels, and graphs of their launches.

use std::collections::{HashMap, HashSet};
use std::ffi::{CString, c_void};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID as LaunchAttribute};

use super::context::Context;
use super::stream::{Event, Stream};
use super::{Gpu, Handle, Result};
use crate::CudaError;

/// A kernel that is loaded on a card.
#[derive(Clone)]
pub struct Function {
    raw: Handle<sys::CUfunc_st>,
    entry: &'static str,
    module: Arc<Module>,
}

struct Module {
    context: Arc<Context>,
    raw: Handle<sys::CUmod_st>,
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every graph holds its functions, and waits for its last run before it lets them go.
        self.context.release(|| unsafe { driver!(cuModuleUnload(self.raw.0)) });
    }
}

impl Function {
    pub(super) fn load(context: &Arc<Context>, cubin: &[u8], entry: &'static str) -> Result<Self> {
        let name =
            CString::new(entry).map_err(|_| CudaError::Invalid(format!("{entry:?} is no kernel name")))?;
        context.enter()?;
        // SAFETY: the image is a whole CUBIN from the compiler, whose cache is checksummed.
        let raw = Handle::new(|raw| unsafe { driver!(cuModuleLoadData(raw, cubin.as_ptr().cast())) })?;
        let module = Arc::new(Module { context: context.clone(), raw });
        // SAFETY: the module is live, and the name ends in a zero.
        let raw =
            Handle::new(|raw| unsafe { driver!(cuModuleGetFunction(raw, module.raw.0, name.as_ptr())) })?;

        let mut static_bytes = 0;
        // SAFETY: the function is live, and the pointer is to a live local.
        unsafe {
            driver!(cuFuncGetAttribute(
                &mut static_bytes,
                Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                raw.0
            ))?;
            let most = context.info.shared_bytes as i32 - static_bytes;
            driver!(cuFuncSetAttribute(
                raw.0,
                Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                most
            ))?;
            // An SM must drain to change its split between cache and shared memory, which would keep
            // consecutive kernels from overlapping. So all ask for the same split.
            driver!(cuFuncSetAttribute(
                raw.0,
                Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                100
            ))?;
        }
        Ok(Self { raw, entry, module })
    }

    /// How many blocks of this size one SM can hold at a time.
    pub fn blocks_per_sm(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        self.module.context.enter()?;
        let (mut blocks, raw) = (0, self.raw.0);
        // SAFETY: the function is live, and the pointer is to a live local.
        unsafe {
            driver!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                raw,
                threads as i32,
                shared_bytes
            ))
        }
        .map(|()| blocks as usize)
    }
}

/// One launch, with every argument resolved.
pub struct KernelLaunch {
    /// The kernel.
    pub function: Function,
    /// Blocks in x, y and z.
    pub grid: [usize; 3],
    /// Blocks in a cluster, along x.
    pub cluster: usize,
    /// Threads in a block.
    pub threads: usize,
    /// Dynamic shared memory of a block.
    pub shared_bytes: usize,
    /// Whether it may start before the previous launch ends, on cards that can do so.
    pub dependent: bool,
    /// Whether the driver must start all blocks together. Such a launch is neither dependent nor in clusters.
    pub cooperative: bool,
    /// The bytes of each parameter.
    pub parameters: Vec<Vec<u8>>,
}

impl KernelLaunch {
    /// # Safety
    /// As for [`Gpu::capture`]. The function's context is current, and `stream` is live in it.
    pub(super) unsafe fn queue(&self, stream: sys::CUstream) -> Result<()> {
        let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
        let blank = |id| sys::CUlaunchAttribute {
            id,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        let mut overlap = blank(LaunchAttribute::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let mut cluster = blank(LaunchAttribute::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        cluster.value.clusterDim =
            sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: narrow(self.cluster), y: 1, z: 1 };
        let overlaps = self.dependent && self.function.module.context.info.dependent_launch;
        let mut together = blank(LaunchAttribute::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
        together.value.cooperative = 1;
        let wanted = match self.cooperative {
            true => 2..3,
            false => usize::from(!overlaps)..1 + usize::from(self.cluster > 1),
        };
        let attributes = &mut [overlap, cluster, together][wanted];
        let config = sys::CUlaunchConfig {
            gridDimX: narrow(self.grid[0]),
            gridDimY: narrow(self.grid[1]),
            gridDimZ: narrow(self.grid[2]),
            blockDimX: narrow(self.threads),
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: narrow(self.shared_bytes),
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameters: Vec<*mut c_void> =
            self.parameters.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        let (function, extra) = (self.function.raw.0, std::ptr::null_mut());
        // SAFETY: the driver copies the parameters before it returns; the caller vouches for their values.
        unsafe { driver!(cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), extra)) }.map_err(
            |error| {
                let Self { function, grid, threads, shared_bytes, .. } = self;
                let shape = format!("grid {grid:?}, {threads} threads, {shared_bytes} shared bytes");
                CudaError::Invalid(format!("could not launch {} ({shape}): {error}", function.entry))
            },
        )
    }
}

/// A launch in a graph. It follows those before it on its branch.
pub struct GraphNode {
    /// The launch.
    pub launch: KernelLaunch,
    /// A small number. Branches run beside each other.
    pub branch: usize,
    /// Earlier nodes that it follows too.
    pub after: Vec<usize>,
}

/// Queues each branch on its stream. The first stream then waits for the others.
///
/// # Safety
/// As for [`Gpu::capture`].
unsafe fn queue_branches(streams: &[Stream], nodes: &[GraphNode]) -> Result<()> {
    let (origin, others) = (&streams[0], &streams[1..]);
    let mark = |stream: &Stream| {
        let event = Event::new(&origin.context, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        event.record(stream).map(|()| event)
    };
    others.iter().try_for_each(|other| other.wait_for(&mark(origin)?))?;
    let awaited: HashSet<_> = nodes.iter().flat_map(|node| &node.after).collect();
    let mut ends = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        let stream = &streams[node.branch];
        node.after.iter().try_for_each(|earlier| stream.wait_for(&ends[earlier]))?;
        // SAFETY: the caller vouches for the launch, and the stream is live.
        unsafe { node.launch.queue(stream.enter()?) }?;
        if awaited.contains(&index) {
            ends.insert(index, mark(stream)?);
        }
    }
    others.iter().try_for_each(|other| origin.wait_for(&mark(other)?))
}

/// Launches that are queued with one call.
pub struct Graph {
    gpu: Gpu,
    raw: Handle<sys::CUgraphExec_st>,
    _functions: Vec<Function>,
}

impl Gpu {
    /// Records launches as a graph. Nothing runs yet.
    ///
    /// # Safety
    /// Each launch has the parameters that its kernel declares. With them the kernel touches only memory
    /// that outlives the graph, and no host memory but fault words.
    pub unsafe fn capture(&self, nodes: &[GraphNode]) -> Result<Graph> {
        // Streams of its own keep other threads' work out of the recording.
        let last_branch = nodes.iter().map(|node| node.branch).max().unwrap_or(0);
        let streams = (0..=last_branch).map(|_| self.stream().sibling()).collect::<Result<Vec<_>>>()?;
        let (raw_stream, mode) =
            (streams[0].enter()?, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the caller vouches for the launches. The capture is ended even if one is refused, and the
        // recording is destroyed once it has been instantiated.
        let raw = unsafe {
            driver!(cuStreamBeginCapture_v2(raw_stream, mode))?;
            let queued = queue_branches(&streams, nodes);
            let recording = Handle::new(|raw| driver!(cuStreamEndCapture(raw_stream, raw)));
            let instance = queued.and_then(|()| match &recording {
                Ok(recording) => Handle::new(|raw| driver!(cuGraphInstantiateWithFlags(raw, recording.0, 0))),
                Err(error) => Err(CudaError::Invalid(error.to_string())),
            });
            if let Ok(recording) = recording {
                driver!(cuGraphDestroy(recording.0))?;
            }
            instance?
        };
        let functions = nodes.iter().map(|node| node.launch.function.clone()).collect();
        Ok(Graph { gpu: self.clone(), raw, _functions: functions })
    }
}

impl Graph {
    /// Queues one run.
    pub fn launch(&self) -> Result<()> {
        // SAFETY: the graph is live, and whoever captured it vouched for its launches.
        unsafe { driver!(cuGraphLaunch(self.raw.0, self.gpu.stream().enter()?)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.gpu.context().release(|| {
            self.gpu.stream().synchronize()?;
            // SAFETY: the graph is live, and its last run has ended.
            unsafe { driver!(cuGraphExecDestroy(self.raw.0)) }
        });
    }
}
