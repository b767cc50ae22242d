//! What the two operators have in common: the tokens' operands, and the sequences over them.

use std::ops::Range;

use raddle_core::{Cost, DType, HostArgs, Input, Operands, Result, Spec, require};

/// An operand that has some channels for each token and head.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub name: &'static str,
    pub dtype: DType,
    /// Of the batch, the tokens and the heads.
    pub strides: [usize; 3],
    /// How many heads share each of its own.
    pub group: usize,
    /// A gate with 1 has the same value in every channel.
    pub width: usize,
}

impl Stream {
    /// Where a token's channels start.
    pub fn offset(&self, batch: usize, token: usize, head: usize) -> usize {
        batch * self.strides[0] + token * self.strides[1] + head / self.group * self.strides[2]
    }
}

/// The sizes and operands of a validated call.
pub(super) struct Recurrence {
    pub batch: usize,
    pub tokens: usize,
    pub heads: usize,
    pub scale: f32,
    pub reverse: bool,
    /// Given if `log_decays` holds logits.
    pub logit_divisor: Option<u16>,
    pub queries: Stream,
    pub keys: Stream,
    pub values: Stream,
    pub log_decays: Option<Stream>,
    pub value_log_decays: Option<Stream>,
    pub erase_gates: Option<Stream>,
    pub write_gates: Option<Stream>,
}

impl Recurrence {
    /// `spec` gives an operand as `[batch, tokens, heads, channels]`.
    pub fn new(inputs: &Operands, scale: f32, reverse: bool, spec: impl Fn(&Spec) -> Spec) -> Result<Self> {
        inputs.shared_dtype("queries", &["keys", "values"])?;
        let (heads, key_heads) = (inputs.dim("heads")?, inputs.dim("key_heads")?);
        require!(
            heads.is_multiple_of(key_heads),
            "`values` has {heads} heads, which is no multiple of the {key_heads} of `keys`"
        );
        let stream = |name| -> Result<Stream> {
            let spec = spec(inputs.spec(name)?);
            let (shape, strides) = (spec.shape(), spec.strides());
            let strides = [strides[0], strides[1], strides[2]];
            Ok(Stream { name, dtype: spec.dtype(), strides, group: heads / shape[2], width: shape[3] })
        };
        let (keys, values) = (stream("keys")?, stream("values")?);
        let gate = |name, like: Stream| -> Result<Option<Stream>> {
            let gate = inputs.has(name).then(|| stream(name)).transpose()?;
            let (width, full) = (gate.map_or(1, |gate| gate.width), like.width);
            require!(
                width == 1 || width == full,
                "`{name}` has {width} channels, but must have 1, or {full} like `{}`",
                like.name
            );
            Ok(gate)
        };
        let whole = spec(inputs.spec("values")?);
        Ok(Self {
            batch: whole.shape()[0],
            tokens: whole.shape()[1],
            heads,
            scale,
            reverse,
            logit_divisor: None,
            queries: stream("queries")?,
            keys,
            values,
            log_decays: gate("log_decays", keys)?,
            value_log_decays: gate("value_log_decays", values)?,
            erase_gates: gate("erase_gates", keys)?,
            write_gates: gate("write_gates", values)?,
        })
    }

    pub fn dtype(&self) -> DType {
        self.values.dtype
    }

    pub fn key_size(&self) -> usize {
        self.keys.width
    }

    pub fn value_size(&self) -> usize {
        self.values.width
    }

    /// The elements of one head's state.
    pub fn state_size(&self) -> usize {
        self.key_size() * self.value_size()
    }

    /// In the order of the fields, which the kernels share.
    pub fn streams(&self) -> [Option<Stream>; 7] {
        let [queries, keys, values] = [self.queries, self.keys, self.values].map(Some);
        [queries, keys, values, self.log_decays, self.value_log_decays, self.erase_gates, self.write_gates]
    }

    /// The same with their elements.
    pub fn bound<'a>(&self, io: &HostArgs<'a>) -> [Option<(Stream, Input<'a>)>; 7] {
        self.streams().map(|stream| stream.and_then(|stream| Some((stream, io.optional(stream.name)?))))
    }

    /// Where a token's result starts in `out`.
    pub fn out_offset(&self, batch: usize, token: usize, head: usize) -> usize {
        ((batch * self.tokens + token) * self.heads + head) * self.value_size()
    }

    /// The tokens of `sequence`, in the order in which they act.
    pub fn scan(&self, sequence: &Sequence) -> impl Iterator<Item = usize> {
        let (Range { start, end }, reverse) = (sequence.tokens.clone(), self.reverse);
        (start..end).map(move |token| if reverse { start + end - 1 - token } else { token })
    }

    /// The work of a call that reads or writes `states` sequences' states in all.
    pub fn cost(&self, states: usize) -> Cost {
        let rows = (self.batch * self.tokens * self.heads) as f64;
        let bytes = |stream: Stream| (stream.width * stream.dtype.size()) as f64 / stream.group as f64;
        let row_bytes = self.streams().into_iter().flatten().map(bytes).sum::<f64>() + bytes(self.values);
        let products = if self.erase_gates.is_some() { 3.0 } else { 2.0 };
        Cost {
            operations: 2.0 * products * rows * self.state_size() as f64,
            bytes: rows * row_bytes + (states * self.heads * self.state_size() * size_of::<f32>()) as f64,
        }
    }
}

/// A run of tokens, with the places of its first and last state. No source stands for zeros.
pub(super) struct Sequence {
    pub batch: usize,
    pub tokens: Range<usize>,
    pub source: Option<usize>,
    pub destination: Option<usize>,
}

/// The states of a call on the host.
pub(super) struct States<'a> {
    /// Where sequences start from, unless that is `written` too.
    pub read: Option<&'a [f32]>,
    pub written: &'a mut [f32],
}

impl States<'_> {
    pub fn sources(&self) -> &[f32] {
        self.read.unwrap_or(self.written)
    }
}

/// The reference, or the CPU version.
pub(super) type Host = fn(&Recurrence, &[Sequence], States<'_>, HostArgs<'_>) -> Result<()>;
