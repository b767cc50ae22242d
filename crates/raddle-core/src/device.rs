//! Where tensors live and programs run.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, Instant};

use raddle_cuda::{CudaError, Gpu};

use crate::buffer::Buffer;
use crate::{Constant, Error, GpuInfo, Result, Spec, Tensor, invalid, transfer};

/// The device that a user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if there is one that Raddle supports, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this index. It never falls back to another device.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => (other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| invalid!("`{text}` is not a device; use auto, cpu, cuda or cuda:N")),
        }
    }
}

/// An open device. Work on a GPU is queued in order, and the host waits only where a method says so.
#[derive(Clone, PartialEq)]
pub enum Device {
    /// The host's cores.
    Cpu,
    /// An NVIDIA GPU.
    Cuda(Gpu),
}

impl Device {
    /// Opens a device. `Auto` says what it chose and why.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        match choice {
            DeviceChoice::Cpu => Ok(Self::Cpu),
            DeviceChoice::Cuda(index) => Ok(Self::Cuda(Gpu::open(index)?)),
            DeviceChoice::Auto => match Gpu::open(0) {
                Ok(gpu) => {
                    tracing::info!("running on cuda:0 ({}), the first GPU found", gpu.info().name);
                    Ok(Self::Cuda(gpu))
                }
                Err(CudaError::Unavailable(reason)) => {
                    tracing::info!("running on the CPU: {reason}");
                    Ok(Self::Cpu)
                }
                Err(error) => Err(error.into()),
            },
        }
    }

    /// The card's properties, if this is a GPU.
    pub fn gpu_info(&self) -> Option<&GpuInfo> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(gpu.info()),
        }
    }

    /// The card's product name, or `cpu`.
    pub fn name(&self) -> &str {
        self.gpu_info().map_or("cpu", |gpu| &gpu.name)
    }

    /// The free and the total bytes of a GPU's memory.
    pub fn memory(&self) -> Result<Option<(usize, usize)>> {
        let Self::Cuda(gpu) = self else { return Ok(None) };
        Ok(Some(gpu.memory()?))
    }

    /// Whether programs here can use the tensors of `other`.
    pub(crate) fn reaches(&self, other: &Self) -> bool {
        self == other
            || matches!((self, other), (Self::Cuda(ours), Self::Cuda(theirs)) if ours.shares_memory_with(theirs))
    }

    /// A tensor of zeros. On the CPU, its pages take memory only once they are written.
    pub fn zeros(&self, spec: Spec) -> Result<Tensor> {
        let buffer = match self {
            Self::Cpu => Buffer::host(spec.bytes())?,
            Self::Cuda(gpu) => {
                let memory = gpu.allocate(spec.bytes())?;
                memory.fill(0..spec.bytes(), 0)?;
                Buffer::Cuda(memory)
            }
        };
        Ok(Tensor::over(buffer, spec))
    }

    /// Puts constants on the device, and waits until they are there. The CPU uses stored tensors in place.
    pub fn load(&self, constants: &[Constant]) -> Result<Vec<Tensor>> {
        match self {
            Self::Cpu => constants.iter().map(Constant::on_host).collect(),
            Self::Cuda(gpu) => transfer::upload(gpu, constants),
        }
    }

    /// Waits for all queued work, and raises any fault that a kernel reported.
    pub fn synchronize(&self) -> Result<()> {
        match self {
            Self::Cpu => Ok(()),
            Self::Cuda(gpu) => Ok(gpu.synchronize()?),
        }
    }

    /// The time that the device spends on what `work` queues. Waits for it.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        match self {
            Self::Cpu => {
                let start = Instant::now();
                work().map(|()| start.elapsed())
            }
            Self::Cuda(gpu) => gpu.time(work),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(gpu) => write!(f, "cuda:{}", gpu.index()),
        }
    }
}
