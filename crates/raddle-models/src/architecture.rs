//! What the engine needs to know of a model, whatever its family.

use std::collections::HashMap;
use std::path::Path;

use raddle_core::{Constant, DType, Program, Spec, Tensor, Value, invalid};

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::config::DenseConfig;

/// Reads the config in `folder`, and gives the architecture that it names.
pub fn load(folder: &Path) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(DenseConfig::load(folder)?))
}

/// The shape of a model's computation. It holds no weights and knows no device.
pub trait Architecture: Send + Sync {
    /// The number of logits.
    fn vocab(&self) -> usize;
    /// The longest sequence.
    fn context(&self) -> usize;
    /// The type that the config gives for the weights.
    fn declared_dtype(&self) -> Option<DType>;
    /// The tensors that a checkpoint must have. The type of the first is taken for the checkpoint's.
    fn parameters(&self) -> Vec<Parameter>;
    /// Named constants that follow from the config.
    fn tables(&self) -> Vec<(String, Constant)>;
    /// What a sequence carries from step to step.
    fn state(&self, precision: Precision, page_size: usize) -> StateLayout;
    /// The bytes that a decode step must move for sequences of these lengths.
    fn decode_bytes(&self, precision: Precision, lengths: &[usize]) -> usize;
    /// Appends the layers, and gives the f32 residual stream with a row for each token.
    fn body(&self, graph: &mut Builder<'_>, step: &Step) -> raddle_core::Result<Value>;
    /// Appends the way from rows of the residual stream to their f32 logits.
    fn head(&self, graph: &mut Builder<'_>, stream: Value) -> raddle_core::Result<Value>;
}

/// The types that a model is run in. The residual stream and the logits are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// Of the weights.
    pub weights: DType,
    /// Of what passes between the operators of a layer.
    pub activations: DType,
    /// Of keys and values.
    pub cache: DType,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its name in the checkpoint.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
}

impl Parameter {
    /// Its values in `checkpoint`, rounded to `dtype`.
    pub fn stored(&self, checkpoint: &Checkpoint, dtype: DType) -> Result<Constant> {
        Ok(Constant::stored(checkpoint.tensor(&self.name, &self.shape)?, dtype))
    }

    /// Seeded values that keep activations of order 1, for benchmarks.
    pub fn random(&self, dtype: DType, seed: u64) -> Constant {
        let (center, radius) = match self.shape[..] {
            [_, inputs] => (0.0, (3.0 / inputs as f64).sqrt()),
            _ if self.name.ends_with("bias") => (0.0, 0.1),
            _ => (1.0, 0.1),
        };
        Constant::uniform(Spec::new(dtype, &self.shape[..]), center, radius).reseeded(seed)
    }
}

/// The tensors that hold a sequence's past.
#[derive(Clone, Debug, Default)]
pub struct StateLayout {
    /// One page of each paged tensor. A sequence goes back to any earlier length by forgetting the rest.
    pub pages: Vec<Spec>,
    /// One sequence's slot of each recurrent tensor. It starts as zeros, and cannot go back.
    pub recurrent: Vec<Spec>,
}

/// The inputs of one step. They are contents of tensors, so one program serves any tokens at any depth.
pub struct Step {
    /// For each row, its token, or -1 for padding.
    pub tokens: Value,
    /// For each row, its place in its sequence.
    pub positions: Value,
    /// For each row, its place in the pages, or -1 for padding.
    pub slots: Value,
    /// As [`raddle_nn::Attention`] takes it.
    pub page_table: Value,
    /// Where each sequence's pages start in the table.
    pub table_starts: Value,
    /// The length of each sequence, with this step's tokens.
    pub lengths: Value,
    /// The most tokens that a sequence may have.
    pub longest: usize,
    /// For each sequence, its slot in the recurrent tensors.
    pub seats: Value,
    /// Where each chunk's rows start. Without it, each sequence has one row.
    pub query_offsets: Option<Value>,
    /// The tensors of [`StateLayout::pages`].
    pub pages: Vec<Value>,
    /// The tensors of [`StateLayout::recurrent`].
    pub recurrent: Vec<Value>,
}

/// A program under construction, with the loaded weights that it may use.
pub struct Builder<'a> {
    /// The calls so far.
    pub program: Program,
    /// The parameters and tables, by name.
    pub weights: &'a HashMap<String, Tensor>,
    /// The types to compute in.
    pub precision: Precision,
}

impl Builder<'_> {
    /// Brings in a weight, if the architecture lists it.
    pub(crate) fn optional(&mut self, name: &str) -> Option<Value> {
        self.weights.get(name).map(|tensor| self.program.bind(tensor))
    }

    pub(crate) fn weight(&mut self, name: &str) -> raddle_core::Result<Value> {
        self.optional(name).ok_or_else(|| invalid!("the weight `{name}` is not loaded"))
    }
}
