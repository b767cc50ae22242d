//! Builds the programs of a step, and queues them on the device.

use std::ops::Range;

use raddle_core::{Arena, DType, Executable, Result, Spec, Tensor, Value};
use raddle_models::architecture::{Builder, Step};
use raddle_nn::{Gather, Sample, TokenLogprobs};

use crate::Model;
use crate::inputs::{Column, Draw, Inputs};
use crate::state::State;

/// The words of [`Runner::chosen`] that hold the token and its log-probability, each aligned for kernels.
pub(crate) const TOKEN_WORD: usize = 0;
pub(crate) const LOGPROB_WORD: usize = 4;

/// What a program does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    /// Reads the token that was chosen last, which never leaves the device, and chooses the next.
    Decode,
    /// Reads a chunk of a prompt.
    Read,
    /// Reads the last chunk of a prompt, and chooses a token.
    ReadAndChoose,
    /// Reads a chunk, and gives the log-probability of each row's target.
    Score,
}

struct Compiled {
    task: Task,
    rows: usize,
    inputs: Inputs,
    executable: Executable,
}

/// The latest program of a kind, and the memory for its temporaries.
struct Slot {
    arena: Arena,
    compiled: Option<Compiled>,
}

/// The tensors that programs are bound to, beside their inputs.
struct Bound {
    model: Model,
    state: State,
    history: Tensor,
    chosen: Tensor,
    scores: Tensor,
}

/// Runs steps of one sequence. On a GPU its methods only queue work, unless they say otherwise.
pub(crate) struct Runner {
    decode: Slot,
    chunk: Slot,
    bound: Bound,
}

impl Runner {
    /// The rows that are scored at a time. Each needs a whole row of logits.
    const SCORE_ROWS: usize = 256;

    pub fn new(model: Model) -> Result<Self> {
        let device = model.device.clone();
        let slot = || Slot { arena: Arena::new(&device), compiled: None };
        let bound = Bound {
            state: State::new(&model)?,
            history: device.zeros(Spec::new(DType::I32, [1, model.vocab()]))?,
            chosen: device.zeros(Spec::new(DType::I32, [LOGPROB_WORD + 1]))?,
            scores: device.zeros(Spec::new(DType::F32, [Self::SCORE_ROWS]))?,
            model,
        };
        Ok(Self { decode: slot(), chunk: slot(), bound })
    }

    pub fn model(&self) -> &Model {
        &self.bound.model
    }

    pub fn state(&self) -> &State {
        &self.bound.state
    }

    /// The `history` of [`Sample`].
    pub fn history(&self) -> &Tensor {
        &self.bound.history
    }

    /// The latest token and its log-probability.
    pub fn chosen(&self) -> &Tensor {
        &self.bound.chosen
    }

    /// Makes room for `tokens`, of which the state has the first `kept`.
    pub fn reserve(&mut self, tokens: usize, kept: usize) -> Result<()> {
        if tokens > self.bound.state.capacity() {
            (self.decode.compiled, self.chunk.compiled) = (None, None);
            self.bound.state.grow(tokens, kept)?;
        }
        Ok(())
    }

    /// Reads `tokens`, which follow the first `start` of the sequence, and chooses the next.
    pub fn prefill(&mut self, start: usize, tokens: &[u32], draw: Draw) -> Result<()> {
        let end = start + tokens.len();
        self.reserve(end, start)?;
        // A GPU needs this many rows to fill its tensor cores. The CPU gains nothing from so many.
        let chunk_rows = if self.is_gpu() { 2048 } else { 512 };
        for (chunk, first) in tokens.chunks(chunk_rows).zip((start..).step_by(chunk_rows)) {
            let positions = first..first + chunk.len();
            let task = if positions.end == end { Task::ReadAndChoose } else { Task::Read };
            self.run(task, positions, chunk, &[], draw)?;
        }
        Ok(())
    }

    /// Reads the latest chosen token at `position`, and chooses the next.
    pub fn decode(&mut self, position: usize, draw: Draw) -> Result<()> {
        self.reserve(position + 1, position)?;
        self.run(Task::Decode, position..position + 1, &[], &[], draw)
    }

    /// The log-probability of each token of a new sequence but the first. It waits for the device.
    pub fn score(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let count = tokens.len().saturating_sub(1);
        self.reserve(count, 0)?;
        let mut logprobs = Vec::with_capacity(count);
        for first in (0..count).step_by(Self::SCORE_ROWS) {
            let end = count.min(first + Self::SCORE_ROWS);
            self.run(
                Task::Score,
                first..end,
                &tokens[first..end],
                &tokens[first + 1..=end],
                Draw::default(),
            )?;
            logprobs.extend(self.bound.scores.rows(0..end - first)?.to_vec::<f32>()?);
        }
        Ok(logprobs)
    }

    pub fn is_gpu(&self) -> bool {
        self.bound.model.device.gpu_info().is_some()
    }

    fn run(
        &mut self,
        task: Task,
        positions: Range<usize>,
        tokens: &[u32],
        targets: &[u32],
        draw: Draw,
    ) -> Result<()> {
        // On a GPU, rows come in whole tiles anyway, so one graph serves all counts up to the next tile.
        let bucket = if self.is_gpu() && task != Task::Decode { 128 } else { 1 };
        let rows = positions.len().next_multiple_of(bucket);
        let slot = if task == Task::Decode { &mut self.decode } else { &mut self.chunk };
        let compiled = match slot.compiled.take().filter(|known| (known.task, known.rows) == (task, rows)) {
            Some(compiled) => compiled,
            None => self.bound.compile(task, rows, &mut slot.arena)?,
        };
        let compiled = slot.compiled.insert(compiled);
        compiled.inputs.write(positions, tokens, targets, draw)?;
        compiled.executable.run()
    }
}

impl Bound {
    fn compile(&self, task: Task, rows: usize, arena: &mut Arena) -> Result<Compiled> {
        let inputs = Inputs::new(&self.model.device, rows)?;
        let mut graph = self.model.builder();
        let step = self.step(&mut graph, task, &inputs)?;
        let stream = self.model.architecture.body(&mut graph, &step)?;
        match task {
            Task::Read => {}
            Task::Decode => self.choose(&mut graph, &inputs, stream)?,
            Task::ReadAndChoose => {
                let last_rows = graph.program.bind(&inputs.last_rows()?);
                let [last] = graph.program.call(&Gather, &[("table", stream), ("indices", last_rows)])?;
                self.choose(&mut graph, &inputs, last)?;
            }
            Task::Score => {
                let logits = self.model.architecture.head(&mut graph, stream)?;
                let targets = graph.program.bind(&inputs.column(Column::Targets)?);
                let [scores] =
                    graph.program.call(&TokenLogprobs, &[("logits", logits), ("tokens", targets)])?;
                graph.program.store(scores, &self.scores.rows(0..rows)?)?;
            }
        }
        Ok(Compiled { task, rows, inputs, executable: arena.compile(&graph.program)? })
    }

    fn step(&self, graph: &mut Builder<'_>, task: Task, inputs: &Inputs) -> Result<Step> {
        let mut bind = |tensor: &Tensor| graph.program.bind(tensor);
        let (tokens, query_offsets) = match task {
            Task::Decode => (self.chosen_word(TOKEN_WORD, DType::I32)?, None),
            _ => (inputs.column(Column::Tokens)?, Some(inputs.query_offsets()?)),
        };
        Ok(Step {
            tokens: bind(&tokens),
            positions: bind(&inputs.column(Column::Positions)?),
            slots: bind(&inputs.column(Column::Slots)?),
            page_table: bind(&self.state.page_table),
            lengths: bind(&inputs.lengths()?),
            query_offsets: query_offsets.as_ref().map(&mut bind),
            pages: self.state.pages.iter().map(&mut bind).collect(),
            recurrent: self.state.recurrent.iter().map(&mut bind).collect(),
        })
    }

    fn choose(&self, graph: &mut Builder<'_>, inputs: &Inputs, stream: Value) -> Result<()> {
        let logits = self.model.architecture.head(graph, stream)?;
        let program = &mut graph.program;
        let operands = [
            ("logits", logits),
            ("settings", program.bind(&inputs.settings()?)),
            ("seeds", program.bind(&inputs.seeds()?)),
            ("slots", program.bind(&inputs.history_slots()?)),
            ("history", program.bind(&self.history)),
        ];
        let [token, logprob] = program.call(&Sample, &operands)?;
        program.store(token, &self.chosen_word(TOKEN_WORD, DType::I32)?)?;
        program.store(logprob, &self.chosen_word(LOGPROB_WORD, DType::F32)?)
    }

    fn chosen_word(&self, word: usize, dtype: DType) -> Result<Tensor> {
        self.chosen.view(word * dtype.size(), Spec::new(dtype, [1]))
    }
}
