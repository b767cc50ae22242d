//! Copies between the host and a device that must not stall it.

use raddle_cuda::{Gpu, Readback};

use crate::buffer::Buffer;
use crate::{Constant, DType, Device, Element, Plan, Result, Spec, Tensor, invalid, require};

/// Puts all constants in one allocation: the driver would round each of its own up to 2 MiB.
pub(crate) fn upload(gpu: &Gpu, constants: &[Constant]) -> Result<Vec<Tensor>> {
    let mut total = 0usize;
    let mut ranges = Vec::with_capacity(constants.len());
    for constant in constants {
        let end = total.saturating_add(constant.spec().bytes());
        ranges.push(total..end);
        total = end.checked_next_multiple_of(Plan::ALIGNMENT).unwrap_or(usize::MAX);
    }
    let memory = gpu.allocate(total)?;
    memory.upload(&ranges, |index, offset, staging| constants[index].produce(offset, staging))?;
    let all = Tensor::over(Buffer::Cuda(memory), Spec::new(DType::U8, [total]));
    constants
        .iter()
        .zip(ranges)
        .map(|(constant, range)| all.view(range.start, constant.spec().clone()))
        .collect()
}

/// Reads one small tensor again and again, without waiting for work that is queued after each read.
pub struct Download {
    tensor: Tensor,
    readback: Option<Readback>,
    /// Words, so that the bytes are aligned for every element type.
    words: Vec<u64>,
}

impl Download {
    /// Prepares to read `tensor`.
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let bytes = tensor.spec().bytes();
        let readback = match tensor.device() {
            Device::Cpu | Device::Sim(_) => None,
            Device::Cuda(gpu) => Some(gpu.readback(bytes)?),
        };
        Ok(Self { tensor: tensor.clone(), readback, words: vec![0; bytes.div_ceil(size_of::<u64>())] })
    }

    /// Queues a copy of the contents that the work queued so far leaves in the tensor.
    pub fn start(&mut self) -> Result<()> {
        let range = self.tensor.byte_range();
        match (&mut self.readback, self.tensor.buffer()) {
            (Some(readback), Buffer::Cuda(memory)) => Ok(readback.start(memory, range.start)?),
            _ => self.tensor.read_bytes(&mut bytemuck::cast_slice_mut(&mut self.words)[..range.len()]),
        }
    }

    /// Whether [`Download::wait`] would return at once.
    pub fn is_ready(&self) -> Result<bool> {
        Ok(self.readback.as_ref().map_or(Ok(true), Readback::is_ready)?)
    }

    /// Waits for the latest copy, and raises any fault that a kernel has reported.
    pub fn wait<T: Element>(&mut self) -> Result<&[T]> {
        let spec = self.tensor.spec();
        require!(spec.dtype() == T::DTYPE, "cannot read {spec} as {}", T::DTYPE);
        let bytes = match &mut self.readback {
            Some(readback) => readback.wait()?,
            None => &bytemuck::cast_slice(&self.words)[..spec.bytes()],
        };
        bytemuck::try_cast_slice(bytes).map_err(|cause| invalid!("cannot read {spec}: {cause}"))
    }
}
