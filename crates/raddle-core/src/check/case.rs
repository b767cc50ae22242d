use crate::{Call, Constant, Op, Result};

/// What a case is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A small, awkward shape. It is checked in every configuration.
    Edge,
    /// A shape from a real model. It is timed.
    Benchmark,
    /// Indices that point outside their tensors. The call must fail and stay within its operands.
    Refusal,
}

/// One call of an operator, with recipes for its inputs.
#[derive(Clone)]
pub struct Case {
    /// Tells it from the operator's other cases.
    pub name: String,
    /// What it is for.
    pub purpose: Purpose,
    /// The validated call.
    pub call: Call,
    /// The inputs, in the call's order.
    pub inputs: Vec<Constant>,
    /// How far a floating-point result may be from the reference, as a share of the element's magnitude
    /// plus its row's root mean square. Integers are always compared exactly.
    pub tolerance: f64,
}

impl Case {
    /// A case that is compared exactly.
    pub fn new<O: Op>(
        name: impl Into<String>,
        purpose: Purpose,
        op: &O,
        inputs: Vec<(&'static str, Constant)>,
    ) -> Result<Self> {
        let specs: Vec<_> = inputs.iter().map(|(name, input)| (*name, input.spec().clone())).collect();
        let inputs = inputs.into_iter().map(|(_, input)| input).collect();
        Ok(Self { name: name.into(), purpose, call: Call::new(op, &specs)?, inputs, tolerance: 0.0 })
    }

    /// Sets [`Case::tolerance`].
    #[must_use]
    pub fn within(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// The inputs for `seed`, each with a random stream of its own.
    pub fn draw(&self, seed: u64) -> Vec<Constant> {
        let inputs = self.inputs.iter().cloned().zip(0..);
        inputs.map(|(input, index)| input.reseeded(seed).reseeded(index)).collect()
    }
}
