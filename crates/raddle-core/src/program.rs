//! A straight line of operator calls.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Access, Call, Config, Fusion, Op, Result, Spec, Tensor, invalid, require};

/// A tensor in a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    program: u64,
    pub(crate) index: usize,
}

pub(crate) struct Slot {
    pub spec: Spec,
    /// The caller's storage. Without it the value is a temporary, placed in an arena.
    pub tensor: Option<Tensor>,
    /// The slot of which this one is a part, and the byte at which it starts there.
    whole: Option<(usize, usize)>,
}

pub(crate) struct Step {
    pub call: Call,
    pub config: Option<Config>,
    /// The slot of each of the call's operands.
    pub slots: Vec<usize>,
    pub branch: usize,
}

/// A straight line of operator calls, validated as it is built. Whoever builds one sees no device.
pub struct Program {
    id: u64,
    pub(crate) slots: Vec<Slot>,
    pub(crate) steps: Vec<Step>,
    pub(crate) fusion: Option<Fusion>,
    /// That of the next call.
    branch: usize,
}

impl Default for Program {
    fn default() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, slots: Vec::new(), steps: Vec::new(), fusion: None, branch: 0 }
    }
}

impl Program {
    /// How many a program can have.
    pub const BRANCHES: usize = 4;

    /// Brings in a tensor. Each run sees the contents that it has at that time.
    pub fn bind(&mut self, tensor: &Tensor) -> Value {
        self.add_slot(tensor.spec().clone(), Some(tensor.clone()))
    }

    /// Appends a call with named inputs, and gives its `N` outputs.
    pub fn call<O: Op, const N: usize>(&mut self, op: &O, inputs: &[(&str, Value)]) -> Result<[Value; N]> {
        let specs = inputs.iter().map(|&(name, value)| Ok((name, self.spec(value)?.clone())));
        let call = Call::new(op, &specs.collect::<Result<Vec<_>>>()?)?;
        let inputs: Vec<Value> = inputs.iter().map(|&(_, value)| value).collect();
        let outputs = self.push(call, &inputs, None)?;
        let count = outputs.len();
        outputs.try_into().map_err(|_| invalid!("{} has {count} outputs, not {N}", O::SIGNATURE.name))
    }

    /// Appends a call that is already validated, with its inputs in order and perhaps a fixed
    /// configuration, and gives its outputs.
    pub fn push(&mut self, call: Call, inputs: &[Value], config: Option<Config>) -> Result<Vec<Value>> {
        let (name, operands) = (call.name(), call.operands());
        let input_count = operands.iter().filter(|(operand, _)| operand.access != Access::Out).count();
        require!(inputs.len() == input_count, "{name} takes {input_count} inputs, not {}", inputs.len());
        for ((operand, expected), &value) in operands.iter().zip(inputs) {
            let given = self.spec(value)?;
            require!(given == expected, "{name}: `{}` is {given}, but must be {expected}", operand.name);
        }
        let outputs: Vec<Value> =
            operands[input_count..].iter().map(|(_, spec)| self.add_slot(spec.clone(), None)).collect();
        let slots = inputs.iter().chain(&outputs).map(|value| value.index).collect();
        self.steps.push(Step { call, config, slots, branch: self.branch });
        Ok(outputs)
    }

    /// Puts the calls that follow on `branch`; the first ones are on 0. A GPU runs each branch in order, and beside the
    /// others. A call still waits for each earlier one whose values it needs or overwrites, so no result changes.
    pub fn switch_to(&mut self, branch: usize) -> Result<()> {
        require!(branch < Self::BRANCHES, "there is no branch {branch} among {}", Self::BRANCHES);
        self.branch = branch;
        Ok(())
    }

    /// Has the call that produces `value` write it straight into `tensor`, where it outlives the run.
    pub fn store(&mut self, value: Value, tensor: &Tensor) -> Result<()> {
        let spec = self.spec(value)?;
        require!(spec == tensor.spec(), "cannot store {spec} in {}", tensor.spec());
        self.unplaced(value)?.tensor = Some(tensor.clone());
        Ok(())
    }

    /// The part of `value` that starts `byte_offset` bytes in, seen as `spec`. Nothing is copied.
    pub fn view(&mut self, value: Value, byte_offset: usize, spec: Spec) -> Result<Value> {
        let view = self.add_slot(spec, None);
        self.place(view, value, byte_offset).map(|()| view)
    }

    /// Has the calls that produce `parts` write them into one value, each from its byte offset. Together they must fill it.
    pub fn join(&mut self, spec: Spec, parts: &[(Value, usize)]) -> Result<Value> {
        let given = parts.iter().map(|&(part, _)| Ok(self.spec(part)?.elements())).sum::<Result<usize>>()?;
        require!(given == spec.elements(), "parts with {given} elements do not fill {spec}");
        let whole = self.add_slot(spec, None);
        parts.iter().try_for_each(|&(part, offset)| self.place(part, whole, offset)).map(|()| whole)
    }

    /// The calls, in order.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.steps.iter().map(|step| &step.call)
    }

    /// The values of the operands of call number `call`, in the order of [`Call::operands`].
    pub fn values(&self, call: usize) -> impl Iterator<Item = Value> {
        self.steps[call].slots.iter().map(|&index| Value { program: self.id, index })
    }

    /// Whether a value lives only within a run.
    pub fn is_temporary(&self, value: Value) -> bool {
        self.slots[self.home(value.index).0].tensor.is_none()
    }

    /// Has a GPU run `fusion` in place of its calls. The program must be complete, and can have one fusion.
    pub fn fuse(&mut self, fusion: Fusion) -> Result<()> {
        let (name, calls) = (fusion.name, &fusion.calls);
        require!(self.fusion.is_none(), "{name}: the program is fused already");
        require!(
            !calls.is_empty() && calls.end <= self.steps.len(),
            "{name}: the program has no calls {calls:?}"
        );
        fusion.operands.iter().try_for_each(|&(_, value, _)| self.spec(value).map(drop))?;
        self.fusion = Some(fusion);
        Ok(())
    }

    /// What [`Program::fuse`] was given.
    pub fn fusion(&self) -> Option<&Fusion> {
        self.fusion.as_ref()
    }

    /// The type and shape of a value.
    pub fn spec(&self, value: Value) -> Result<&Spec> {
        require!(value.program == self.id, "a value of another program was used");
        Ok(&self.slots[value.index].spec)
    }

    /// The slot that has the storage of `slot`, and the byte at which `slot` starts there.
    pub(crate) fn home(&self, mut slot: usize) -> (usize, usize) {
        let mut start = 0;
        while let Some((whole, offset)) = self.slots[slot].whole {
            (slot, start) = (whole, start + offset);
        }
        (slot, start)
    }

    fn place(&mut self, part: Value, whole: Value, offset: usize) -> Result<()> {
        let (inner, outer) = (self.spec(part)?, self.spec(whole)?);
        let fits = offset.checked_add(inner.bytes()).is_some_and(|end| end <= outer.bytes());
        require!(fits, "{inner} at byte {offset} passes the end of {outer}");
        self.unplaced(part)?.whole = Some((whole.index, offset));
        Ok(())
    }

    fn unplaced(&mut self, value: Value) -> Result<&mut Slot> {
        let slot = &mut self.slots[value.index];
        require!(slot.tensor.is_none() && slot.whole.is_none(), "the value already has its storage");
        Ok(slot)
    }

    fn add_slot(&mut self, spec: Spec, tensor: Option<Tensor>) -> Value {
        self.slots.push(Slot { spec, tensor, whole: None });
        Value { program: self.id, index: self.slots.len() - 1 }
    }
}
