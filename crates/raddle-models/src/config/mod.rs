//! What a model's `config.json` says about its architecture.

mod family;
mod rope;
mod windows;

use std::path::Path;

use raddle_core::DType;

use self::family::Family;
use crate::error::Result;
use crate::json::{JsonFile, Object};
use crate::rope::Rope;

pub(crate) const CONFIG_FILE: &str = "config.json";

// Far above any published model, yet low enough that no product of sizes overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_LAYERS: usize = 1 << 12;
const MAX_HEADS: usize = 1 << 12;
const MAX_HEAD_SIZE: usize = 1 << 12;
const MAX_VOCAB: usize = 1 << 24;
/// RoPE angles are computed from f32 positions, which are exact up to here.
const MAX_CONTEXT: usize = 1 << 24;

/// A decoder made of RMSNorm, grouped-query attention with RoPE, and SwiGLU.
#[derive(Clone, Debug, PartialEq)]
pub struct DenseConfig {
    /// The family, as `config.json` names it.
    pub model_type: String,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Number of decoder layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads; divides `heads`.
    pub kv_heads: usize,
    /// Width of one head; even. `heads * head_size` need not equal `hidden`.
    pub head_size: usize,
    /// Width of the feed-forward block.
    pub ffn: usize,
    /// Rows of the embedding table, which may exceed the tokenizer's vocabulary.
    pub vocab: usize,
    /// The longest sequence, including what RoPE scaling adds.
    pub context: usize,
    /// The epsilon of every RMSNorm.
    pub norm_eps: f32,
    /// Whether the embedding table is also the output projection.
    pub tied: bool,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether the gate, up and down projections have biases.
    pub mlp_bias: bool,
    /// Whether each query and key head is RMS-normalized before RoPE.
    pub qk_norm: bool,
    /// For each layer, how many tokens a query sees, its own included. `None` is all of them.
    pub windows: Vec<Option<usize>>,
    /// The rotary position embedding.
    pub rope: Rope,
    /// The type that the weights are declared to have.
    pub dtype: Option<DType>,
}

impl DenseConfig {
    /// Reads `config.json` in `folder`, as transformers 4 or 5 saved it.
    ///
    /// A missing key takes its family's default in transformers. A setting that Raddle would not
    /// compute as transformers does is an error.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let file = JsonFile::read(folder.as_ref().join(CONFIG_FILE))?;
        let json = file.root()?;
        let family = Family::of(&json)?;
        refuse_quantization(&json)?;
        json.get("hidden_act").choice(&[("silu", ()), ("swish", ())])?;

        let size = |key, default, limit| json.get(key).integer(1..=limit).map(|size| size.unwrap_or(default));
        let hidden = size("hidden_size", family.hidden, MAX_WIDTH)?;
        let layers = size("num_hidden_layers", family.layers, MAX_LAYERS)?;
        let heads = size("num_attention_heads", family.heads, MAX_HEADS)?;
        let positions = size("max_position_embeddings", family.positions, MAX_CONTEXT)?;
        let (rope, context) = rope::read(&json, positions)?;

        Ok(Self {
            model_type: family.model_type.to_owned(),
            hidden,
            layers,
            heads,
            kv_heads: kv_heads(&json, family, heads)?,
            head_size: head_size(&json, family, hidden, heads)?,
            ffn: size("intermediate_size", family.ffn, MAX_WIDTH)?,
            vocab: size("vocab_size", family.vocab, MAX_VOCAB)?,
            context,
            norm_eps: json.get("rms_norm_eps").number(0.0..=1.0)?.unwrap_or(1e-6) as f32,
            tied: json.get("tie_word_embeddings").flag()?.unwrap_or(false),
            qkv_bias: family.qkv_bias.resolve(&json)?,
            output_bias: family.output_bias.resolve(&json)?,
            mlp_bias: family.mlp_bias.resolve(&json)?,
            qk_norm: family.qk_norm,
            windows: windows::read(&json, family.windows, layers)?,
            rope,
            dtype: json.get("dtype").or(json.get("torch_dtype")).choice(&[
                ("bfloat16", DType::BF16),
                ("float16", DType::F16),
                ("float32", DType::F32),
            ])?,
        })
    }
}

fn refuse_quantization(json: &Object) -> Result<()> {
    let field = json.get("quantization_config");
    match field.object()? {
        None => Ok(()),
        Some(settings) => Err(settings.get("quant_method").or(field).invalid(
            "Raddle does not read quantized checkpoints: use the model's bf16, f16 or f32 original",
        )),
    }
}

fn kv_heads(json: &Object, family: &Family, heads: usize) -> Result<usize> {
    let field = json.get("num_key_value_heads");
    // A null asks for one KV head per query head, even where the family's default differs.
    let stated = if field.is_absent() { family.kv_heads } else { field.integer(1..=MAX_HEADS)? };
    let kv_heads = stated.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        return Err(field.invalid(format!(
            "the {heads} heads of `num_attention_heads` must divide evenly among the {kv_heads} KV heads"
        )));
    }
    Ok(kv_heads)
}

fn head_size(json: &Object, family: &Family, hidden: usize, heads: usize) -> Result<usize> {
    let field = json.get("head_dim");
    let stated = field.integer(2..=MAX_HEAD_SIZE)?.or(family.head_size);
    let size = stated.unwrap_or(hidden / heads);
    if size.is_multiple_of(2) && (2..=MAX_HEAD_SIZE).contains(&size) {
        return Ok(size);
    }
    Err(field.invalid(match stated {
        Some(_) => "RoPE rotates pairs, so it must be even".to_owned(),
        None => format!(
            "`hidden_size` {hidden} over `num_attention_heads` {heads} gives a head size of {size}, \
             which must be an even number from 2 to {MAX_HEAD_SIZE}"
        ),
    }))
}
