//! From a [`Program`] to something that runs.

mod cuda;
mod eager;
mod encode;
mod layout;
#[cfg(test)]
mod layout_tests;
mod order;
mod planned;
mod relocate;
mod sim;
mod timeline;

use std::collections::HashSet;
use std::time::Instant;

use crate::buffer::{Binding, check_writes, lend};
use crate::cpu::with_threads_awake;
use crate::{Access, Arg, Call, DType, Device, Program, Result, Spec, Tensor, invalid, require};
pub use eager::Eager;
pub(crate) use encode::size as parameter_bytes;
use layout::Layout;
use planned::Planned;
use timeline::Timeline;
pub use timeline::{Span, TaskSpan};

/// Scratch memory for temporaries and workspaces. Programs that run one after another can share it.
pub struct Arena {
    device: Device,
    memory: Option<Tensor>,
}

impl Arena {
    /// An arena that is empty until a program needs it.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), memory: None }
    }

    pub(crate) fn over(memory: Tensor) -> Self {
        Self { device: memory.device(), memory: Some(memory) }
    }

    /// Grows by replacement. Executables compiled before keep the memory that they were given.
    fn at_least(&mut self, bytes: usize) -> Result<Tensor> {
        if let Some(memory) = self.memory.as_ref().filter(|memory| memory.spec().bytes() >= bytes) {
            return Ok(memory.clone());
        }
        self.memory = None;
        Ok(self.memory.insert(self.device.zeros(Spec::new(DType::U8, [bytes]))?).clone())
    }

    /// Grows to fit the largest of `programs`, and compiles all their kernels at once, on all cores.
    pub fn prepare<'a>(&mut self, programs: impl IntoIterator<Item = &'a Program>) -> Result<()> {
        let (mut bytes, mut kernels) = (0, HashSet::new());
        for program in programs {
            let plans = Planned::all(program, &self.device)?;
            bytes = bytes.max(Layout::new(program, &plans).bytes);
            kernels.extend(
                plans.into_iter().flat_map(|planned| planned.plan.launches).map(|launch| launch.kernel),
            );
        }
        self.device.compile_ahead(&Vec::from_iter(&kernels))?;
        self.at_least(bytes).map(drop)
    }

    /// Plans `program` for the arena's device, places its temporaries and compiles its kernels.
    pub fn compile(&mut self, program: &Program) -> Result<Executable> {
        self.build(program, false)
    }

    /// As [`Arena::compile`], with kernels that leave stamps for [`Executable::run_timed`].
    pub fn compile_timed(&mut self, program: &Program) -> Result<Executable> {
        self.build(program, true)
    }

    fn build(&mut self, program: &Program, timed: bool) -> Result<Executable> {
        let mut planned = Planned::all(program, &self.device)?;
        let layout = Layout::new(program, &planned);
        let memory = self.at_least(layout.bytes)?;
        let calls = planned.iter().map(|planned| self.bind(program, planned, &memory, &layout));
        let mut calls = calls.collect::<Result<Vec<_>>>()?;
        let timeline = (timed && self.device.gpu_info().is_some())
            .then(|| Timeline::new(program, &self.device, &mut planned, &mut calls))
            .transpose()?;

        let backend = match &self.device {
            Device::Cpu => Backend::Cpu(program.calls().cloned().collect()),
            Device::Cuda(gpu) => Backend::Cuda(cuda::capture(gpu, &calls, &planned, &memory, &layout)?),
            Device::Sim(simulator) => {
                Backend::Sim(sim::Script::new(simulator, &calls, &planned, &memory, &layout.workspaces)?)
            }
        };
        Ok(Executable { backend, calls, timeline, _memory: memory })
    }

    fn bind(
        &self,
        program: &Program,
        planned: &Planned<'_>,
        memory: &Tensor,
        layout: &Layout,
    ) -> Result<BoundCall> {
        let mut bindings = Vec::with_capacity(planned.operands.len());
        for &(name, slot, access) in &planned.operands {
            let ((home, offset), spec) = (program.home(slot), program.slots[slot].spec.clone());
            let tensor = match &program.slots[home].tensor {
                Some(tensor) => tensor.view(offset, spec)?,
                None => memory.view(layout.slots[home] + offset, spec)?,
            };
            let (op, found, device) = (planned.name, tensor.device(), &self.device);
            require!(
                device.reaches(&found),
                "{op}: `{name}` is on {found}, but the program runs on {device}"
            );
            bindings.push(tensor.binding(name, access != Access::In));
        }
        check_writes(&bindings)?;
        for (name, table) in planned.tables() {
            bindings
                .push(self.device.zeros(Spec::new(DType::U8, [encode::size(table)]))?.binding(name, false));
        }
        Ok(BoundCall { bindings, stamps: Vec::new() })
    }
}

/// The scratch bytes that `program` needs on `device`.
pub(crate) fn arena_bytes(program: &Program, device: &Device) -> Result<usize> {
    Ok(Layout::new(program, &Planned::all(program, device)?).bytes)
}

/// The tensors of one plan.
struct BoundCall {
    /// Its operands, and then its tables.
    bindings: Vec<Binding>,
    /// What a timed kernel writes, even before its wait.
    stamps: Vec<Binding>,
}

impl BoundCall {
    fn find(&self, name: &str) -> Option<&Binding> {
        self.bindings.iter().chain(&self.stamps).find(|binding| binding.name == name)
    }

    /// Fills the plan's tables with what `encode` makes of them.
    fn write_tables(
        &self,
        planned: &Planned<'_>,
        mut encode: impl FnMut(&Arg) -> Result<Vec<u8>>,
    ) -> Result<()> {
        let mut tables = planned.tables().iter().zip(&self.bindings[planned.operands.len()..]);
        tables.try_for_each(|((_, table), binding)| binding.tensor.write_bytes(&encode(table)?))
    }
}

enum Backend {
    Cpu(Vec<Call>),
    Cuda(raddle_cuda::Graph),
    Sim(sim::Script),
}

/// A compiled program. It keeps every tensor that it uses alive.
pub struct Executable {
    backend: Backend,
    calls: Vec<BoundCall>,
    timeline: Option<Timeline>,
    _memory: Tensor,
}

impl Executable {
    /// Runs the program. On a GPU this queues one graph, and never allocates, compiles or waits.
    pub fn run(&self) -> Result<()> {
        match &self.backend {
            Backend::Cuda(graph) => Ok(graph.launch()?),
            Backend::Sim(script) => script.run(),
            Backend::Cpu(calls) => self.run_on_cpu(calls, |_| {}),
        }
    }

    /// Runs a program from [`Arena::compile_timed`], waits for it, and says where its time went.
    pub fn run_timed(&self) -> Result<Vec<Span>> {
        let Backend::Cpu(calls) = &self.backend else {
            let timeline =
                self.timeline.as_ref().ok_or_else(|| invalid!("the program has no timed kernels"))?;
            return timeline.record(|| self.run());
        };
        let (start, mut ends) = (Instant::now(), vec![0.0; calls.len() + 1]);
        self.run_on_cpu(calls, |index| ends[index + 1] = start.elapsed().as_secs_f64() * 1e6)?;
        let span = |(index, call)| {
            let (started, ended) = (ends[index], ends[index + 1]);
            Span { started, resumed: started, ended, ..Span::blank(call, index, "cpu", None) }
        };
        Ok(calls.iter().enumerate().map(span).collect())
    }

    fn run_on_cpu(&self, calls: &[Call], mut after_each: impl FnMut(usize) + Send) -> Result<()> {
        with_threads_awake(|| {
            calls.iter().zip(&self.calls).enumerate().try_for_each(|(index, (call, bound))| {
                lend(&bound.bindings, |io| call.cpu(io)).map(|()| after_each(index))
            })
        })
    }
}
