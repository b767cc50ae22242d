//! Binds plans to a simulated card.

use std::ops::Range;
use std::sync::Arc;

use raddle_cuda::CudaError;
use raddle_sim::{MapElement, Memory};

use super::BoundCall;
use super::encode::{check_alignment, encode};
use super::planned::Planned;
use crate::buffer::Buffer;
use crate::{Access, Arg, Launch, MapDimension, Result, Simulator, Spec, Tensor, TensorMap, invalid};

/// The launches of a program, with their buffers.
pub(super) struct Script {
    simulator: Simulator,
    calls: Vec<ScriptedCall>,
}

struct ScriptedCall {
    name: &'static str,
    /// Outputs and workspace, which hold nothing that a kernel may read when the call starts.
    undefined: Vec<(Memory, Range<usize>)>,
    fault: Memory,
    launches: Vec<ScriptedLaunch>,
}

struct ScriptedLaunch {
    kernel: Arc<raddle_sim::Kernel>,
    plan: Launch,
    parameters: Vec<Vec<u8>>,
    buffers: Vec<raddle_sim::Buffer>,
}

const FAULT_WORD: Range<usize> = 0..size_of::<u32>();

fn place(tensor: &Tensor) -> Result<(Memory, Range<usize>)> {
    match tensor.buffer() {
        Buffer::Sim { memory, .. } => Ok((memory.clone(), tensor.byte_range())),
        _ => Err(invalid!("{tensor:?} is not on the simulator")),
    }
}

/// The bytes of `span` that hold elements. The gaps between them may belong to other values.
fn runs(spec: &Spec, span: Range<usize>) -> Vec<Range<usize>> {
    if spec.is_dense() {
        return vec![span];
    }
    let (last, size) = (spec.shape().len() - 1, spec.dtype().size());
    let length = if spec.strides()[last] == 1 { spec.shape()[last] } else { 1 };
    let starts = (0..spec.elements()).step_by(length).map(|index| span.start + spec.offset(index) * size);
    starts.map(|start| start..start + length * size).collect()
}

fn encode_map(map: &TensorMap, address: u64) -> Result<Vec<u8>> {
    let element = match map.element()? {
        raddle_cuda::MapElement::U8 => MapElement::U8,
        raddle_cuda::MapElement::I32 => MapElement::I32,
        raddle_cuda::MapElement::F16 => MapElement::F16,
        raddle_cuda::MapElement::BF16 => MapElement::BF16,
        raddle_cuda::MapElement::F32 => MapElement::F32,
    };
    let dimensions = map.dimensions.iter().map(|&MapDimension { size, stride_bytes, boxed }| {
        raddle_sim::MapDimension { size, stride_bytes, boxed }
    });
    let (dimensions, swizzle_bytes) = (dimensions.collect(), map.swizzle_bytes());
    Ok(raddle_sim::TensorMap { address, element, dimensions, swizzle_bytes }.encode()?)
}

impl Script {
    pub fn new(
        simulator: &Simulator,
        calls: &[BoundCall],
        plans: &[Planned<'_>],
        arena: &Tensor,
        workspaces: &[usize],
    ) -> Result<Self> {
        let kernels: Vec<_> =
            plans.iter().flat_map(|planned| &planned.plan.launches).map(|launch| &launch.kernel).collect();
        let mut kernels = simulator.load(&kernels)?.into_iter();
        let mut scripted = Vec::with_capacity(calls.len());
        for ((call, planned), &start) in calls.iter().zip(plans).zip(workspaces) {
            let plan = &planned.plan;
            let workspace = arena.rows(start..start + plan.workspace_bytes)?;
            let fault = Memory::zeros(FAULT_WORD.end)?;
            let binder = Binder { call, planned, workspace: &workspace, fault: &fault };
            let launches =
                plan.launches.iter().zip(&mut kernels).map(|(launch, kernel)| binder.bind(launch, kernel));
            let launches = launches.collect::<Result<_>>()?;

            let operands = planned.operands.iter().zip(&call.bindings);
            let outputs = operands.filter(|((.., access), _)| *access == Access::Out);
            let mut undefined = Vec::new();
            for tensor in outputs.map(|(_, binding)| &binding.tensor).chain([&workspace]) {
                let (memory, span) = place(tensor)?;
                undefined.extend(runs(tensor.spec(), span).into_iter().map(|run| (memory.clone(), run)));
            }
            scripted.push(ScriptedCall { name: planned.name, undefined, fault, launches });
        }
        Ok(Self { simulator: simulator.clone(), calls: scripted })
    }

    pub fn run(&self) -> Result<()> {
        for call in &self.calls {
            call.undefined.iter().for_each(|(memory, range)| memory.forget(range.clone()));
            call.fault.write(FAULT_WORD, |word| word.fill(0));
            for ScriptedLaunch { kernel, plan, parameters, buffers } in &call.launches {
                let Launch { grid, cluster, threads, shared_bytes, .. } = *plan;
                // Every dependent launch is held to its promise, even one that has no kernel before it here.
                let dependent = plan.dependent && self.simulator.info().dependent_launch;
                self.simulator.run(&raddle_sim::Launch {
                    kernel,
                    grid,
                    cluster,
                    threads,
                    shared_bytes,
                    dependent,
                    parameters,
                    buffers,
                })?;
            }
            let mut word = [0; FAULT_WORD.end];
            call.fault.read(0, &mut word);
            if let Some(fault) = CudaError::of_fault_word(call.name, u32::from_ne_bytes(word)) {
                return Err(fault.into());
            }
        }
        Ok(())
    }
}

/// Gives each pointer of one call's launches a buffer.
struct Binder<'a> {
    call: &'a BoundCall,
    planned: &'a Planned<'a>,
    workspace: &'a Tensor,
    fault: &'a Memory,
}

impl Binder<'_> {
    fn bind(&self, launch: &Launch, kernel: Arc<raddle_sim::Kernel>) -> Result<ScriptedLaunch> {
        let mut buffers: Vec<raddle_sim::Buffer> = Vec::new();
        let mut pointer = |arg: &Arg| {
            let Some(buffer) = self.buffer(arg)? else { return Ok(0) };
            let known =
                buffers.iter().position(|known| known.name == buffer.name && known.range == buffer.range);
            let index = known.unwrap_or(buffers.len());
            match buffers.get_mut(index) {
                Some(known) => known.early |= buffer.early,
                None => buffers.push(buffer),
            }
            Ok(raddle_sim::Buffer::address(index))
        };
        // Tables come first, so that their pointers are the same in each of the plan's launches.
        self.call.write_tables(self.planned, |table| encode(table, &mut pointer, &encode_map))?;
        let parameters =
            launch.args.iter().map(|arg| encode(arg, &mut pointer, &encode_map)).collect::<Result<_>>()?;
        Ok(ScriptedLaunch { kernel, plan: launch.clone(), parameters, buffers })
    }

    /// None for an operand that the call leaves out.
    fn buffer(&self, arg: &Arg) -> Result<Option<raddle_sim::Buffer>> {
        let (name, (memory, range), writable, early) = match *arg {
            Arg::Operand(name) | Arg::Early(name) => {
                let Some(binding) = self.call.find(name) else { return Ok(None) };
                let is_stamps = self.call.stamps.iter().any(|stamps| stamps.name == name);
                check_alignment(name, binding.tensor.byte_range().start as u64)?;
                (
                    name,
                    place(&binding.tensor)?,
                    binding.written,
                    is_stamps || matches!(arg, Arg::Early(_)) && !binding.written,
                )
            }
            Arg::Workspace { offset, bytes } => {
                ("workspace", place(&self.workspace.rows(offset..offset + bytes)?)?, true, false)
            }
            _ => ("fault", (self.fault.clone(), FAULT_WORD), true, true),
        };
        Ok(Some(raddle_sim::Buffer { name: name.into(), memory, range, writable, early }))
    }
}
