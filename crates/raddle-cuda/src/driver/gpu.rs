//! An open card with its one queue of work.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;

use super::context::{Context, device_count};
use super::stream::{Event, Pinned, Stream};
use super::{Function, Result};
use crate::compiler::{Compiler, Kernel};
use crate::{CudaError, GpuInfo};

const FAULT_WORDS: usize = 1024;

/// An open card. Clones share one queue, on which all copies and graphs run in order.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    index: usize,
    stream: Stream,
    compiler: Mutex<Option<Compiler>>,
    functions: Mutex<HashMap<Kernel, Function>>,
    /// One word for each label, in host memory, so that looking at them costs no copy.
    fault_words: Pinned,
    fault_labels: Mutex<Vec<&'static str>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// The number of cards that the driver sees.
    pub fn count() -> Result<usize> {
        device_count()
    }

    /// Opens a card.
    pub fn open(index: usize) -> Result<Self> {
        let context = Context::open(index)?;
        Ok(Self(Arc::new(Shared {
            index,
            stream: Stream::new(&context)?,
            compiler: Mutex::default(),
            functions: Mutex::default(),
            fault_words: Pinned::new(&context, FAULT_WORDS * size_of::<AtomicU32>())?,
            fault_labels: Mutex::default(),
        })))
    }

    /// The card's index among those that the driver sees.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The card's properties.
    pub fn info(&self) -> &GpuInfo {
        &self.context().info
    }

    /// The CUDA version of the driver, such as 13000 for 13.0.
    pub fn driver_version(&self) -> u32 {
        self.context().driver_version
    }

    /// The free and the total bytes of the card's memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        self.context().enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and the pointers are to live locals.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free, total))
    }

    /// Loads kernels, compiling in parallel those that are in no cache. The first call finds NVRTC.
    pub fn functions(&self, kernels: &[&Kernel]) -> Result<Vec<Function>> {
        let mut functions = lock(&self.0.functions);
        let mut missing: Vec<Kernel> = Vec::new();
        for &kernel in kernels {
            if !functions.contains_key(kernel) && !missing.contains(kernel) {
                missing.push(kernel.clone());
            }
        }
        if !missing.is_empty() {
            let mut slot = lock(&self.0.compiler);
            let compiler = match &mut *slot {
                Some(compiler) => compiler,
                empty => empty.insert(Compiler::find_or_install(self.driver_version())?),
            };
            let cubins = compiler.compile(&missing, self.info().arch)?;
            for (kernel, cubin) in missing.into_iter().zip(cubins) {
                let function = Function::load(self.context(), &cubin, kernel.entry)?;
                functions.insert(kernel, function);
            }
        }
        Ok(kernels.iter().map(|&kernel| functions[kernel].clone()).collect())
    }

    /// The address of a word that a kernel sets to have the next wait raise a fault with `label`.
    pub fn fault_word(&self, label: &'static str) -> Result<u64> {
        let mut labels = lock(&self.0.fault_labels);
        let index = labels.iter().position(|known| *known == label).unwrap_or(labels.len());
        if index == FAULT_WORDS {
            return Err(CudaError::Invalid(format!("more than {FAULT_WORDS} operators are in use")));
        }
        if index == labels.len() {
            labels.push(label);
        }
        Ok(self.fault_words()[index].as_ptr() as u64)
    }

    /// Waits for all queued work, and raises any fault that a kernel reported.
    pub fn synchronize(&self) -> Result<()> {
        self.stream().synchronize()?;
        self.raise_faults()
    }

    /// The time that the card spends on what `work` queues. Waits for it.
    pub fn time<E: From<CudaError>>(
        &self,
        work: impl FnOnce() -> std::result::Result<(), E>,
    ) -> std::result::Result<Duration, E> {
        let start = Event::new(self.context(), CUevent_flags::CU_EVENT_DEFAULT)?;
        let end = Event::new(self.context(), CUevent_flags::CU_EVENT_DEFAULT)?;
        start.record(self.stream())?;
        work()?;
        end.record(self.stream())?;
        let milliseconds = end.milliseconds_since(&start)?;
        self.raise_faults()?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }

    /// Clears every fault word, and reports the first that was set.
    pub(super) fn raise_faults(&self) -> Result<()> {
        let labels = lock(&self.0.fault_labels);
        let set = labels.iter().zip(self.fault_words()).filter(|(_, word)| word.load(Ordering::Relaxed) != 0);
        let first = set.fold(None, |first, (&label, word)| {
            word.store(0, Ordering::Relaxed);
            first.or(Some(label))
        });
        first.map_or(Ok(()), |label| Err(CudaError::Fault(label)))
    }

    fn fault_words(&self) -> &[AtomicU32] {
        // SAFETY: the allocation has this many zeroed, aligned words, which the host touches only atomically.
        unsafe { std::slice::from_raw_parts(self.0.fault_words.start().cast(), FAULT_WORDS) }
    }

    pub(super) fn stream(&self) -> &Stream {
        &self.0.stream
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.0.stream.context
    }
}

/// Two openings of one card differ, as work on their queues is not ordered.
impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
