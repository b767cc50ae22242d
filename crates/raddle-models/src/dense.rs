//! The decoder that Llama, Mistral and Qwen share, in five operator calls a layer.

use raddle_core::{Constant, DType, Result, Spec, Value};
use raddle_nn::{Attention, Gather, Linear};

use crate::architecture::{Architecture, Builder, Parameter, Precision, StateLayout, Step};
use crate::config::DenseConfig;

const EMBEDDINGS: &str = "model.embed_tokens.weight";
const FINAL_NORM: &str = "model.norm.weight";
const HEAD: &str = "lm_head.weight";
const FREQUENCIES: &str = "rope.frequencies";

/// Each call's operands, with the names that a layer's weights have in a checkpoint.
type Weights = &'static [(&'static str, &'static str)];

const QKV: Weights = &[
    ("norm_weight", "input_layernorm.weight"),
    ("weight", "self_attn.q_proj.weight"),
    ("bias", "self_attn.q_proj.bias"),
    ("key_weight", "self_attn.k_proj.weight"),
    ("key_bias", "self_attn.k_proj.bias"),
    ("value_weight", "self_attn.v_proj.weight"),
    ("value_bias", "self_attn.v_proj.bias"),
    ("query_norm", "self_attn.q_norm.weight"),
    ("key_norm", "self_attn.k_norm.weight"),
];
const OUTPUT: Weights = &[("weight", "self_attn.o_proj.weight"), ("bias", "self_attn.o_proj.bias")];
const GATE_AND_UP: Weights = &[
    ("norm_weight", "post_attention_layernorm.weight"),
    ("weight", "mlp.up_proj.weight"),
    ("bias", "mlp.up_proj.bias"),
    ("gate_weight", "mlp.gate_proj.weight"),
    ("gate_bias", "mlp.gate_proj.bias"),
];
const DOWN: Weights = &[("weight", "mlp.down_proj.weight"), ("bias", "mlp.down_proj.bias")];

fn in_layer(layer: usize, name: &str) -> String {
    format!("model.layers.{layer}.{name}")
}

impl DenseConfig {
    fn linear(&self, output: DType) -> Linear {
        Linear { output, norm_eps: self.norm_eps, rope_scale: self.rope.scale() }
    }

    /// The tensors of one layer, without its prefix.
    fn layer_parameters(&self) -> Vec<(String, Vec<usize>)> {
        let (hidden, ffn) = (self.hidden, self.ffn);
        let (width, kv_width) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let mut norms = vec![("input_layernorm", hidden), ("post_attention_layernorm", hidden)];
        if self.qk_norm {
            norms.extend([("self_attn.q_norm", self.head_size), ("self_attn.k_norm", self.head_size)]);
        }
        let mut parameters: Vec<_> =
            norms.iter().map(|(name, size)| (format!("{name}.weight"), vec![*size])).collect();
        for (name, outputs, inputs, has_bias) in [
            ("self_attn.q_proj", width, hidden, self.qkv_bias),
            ("self_attn.k_proj", kv_width, hidden, self.qkv_bias),
            ("self_attn.v_proj", kv_width, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, width, self.output_bias),
            ("mlp.gate_proj", ffn, hidden, self.mlp_bias),
            ("mlp.up_proj", ffn, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, ffn, self.mlp_bias),
        ] {
            parameters.push((format!("{name}.weight"), vec![outputs, inputs]));
            parameters.extend(has_bias.then(|| (format!("{name}.bias"), vec![outputs])));
        }
        parameters
    }

    fn layer(&self, graph: &mut Builder<'_>, step: &Step, layer: usize, stream: Value) -> Result<Value> {
        let product =
            |graph: &mut Builder<'_>, output, weights: Weights, inputs: &[(&'static str, Value)]| {
                let present = |&(operand, name)| Some((operand, graph.optional(&in_layer(layer, name))?));
                let inputs: Vec<_> =
                    weights.iter().filter_map(present).chain(inputs.iter().copied()).collect();
                graph.program.call(&self.linear(output), &inputs).map(|[out]| out)
            };
        let activations = graph.precision.activations;
        let pages = [("key_pages", step.pages[2 * layer]), ("value_pages", step.pages[2 * layer + 1])];

        let frequencies = graph.weight(FREQUENCIES)?;
        let places = [
            ("x", stream),
            ("frequencies", frequencies),
            ("positions", step.positions),
            ("slots", step.slots),
        ];
        let queries = product(graph, activations, QKV, &[&places[..], &pages].concat())?;

        let attention = Attention {
            scale: (self.head_size as f32).sqrt().recip(),
            window: self.windows[layer],
            longest: step.longest,
        };
        let mut inputs = vec![
            ("queries", queries),
            ("page_table", step.page_table),
            ("table_starts", step.table_starts),
            ("lengths", step.lengths),
        ];
        inputs.extend(pages.into_iter().chain(step.query_offsets.map(|offsets| ("query_offsets", offsets))));
        let [attended] = graph.program.call(&attention, &inputs)?;
        let stream = product(graph, DType::F32, OUTPUT, &[("x", attended), ("residual", stream)])?;

        let gated = product(graph, activations, GATE_AND_UP, &[("x", stream)])?;
        product(graph, DType::F32, DOWN, &[("x", gated), ("residual", stream)])
    }
}

impl Architecture for DenseConfig {
    fn vocab(&self) -> usize {
        self.vocab
    }

    fn context(&self) -> usize {
        self.context
    }

    fn declared_dtype(&self) -> Option<DType> {
        self.dtype
    }

    fn parameters(&self) -> Vec<Parameter> {
        let table = vec![self.vocab, self.hidden];
        let mut named = vec![(EMBEDDINGS.to_owned(), table.clone())];
        for layer in 0..self.layers {
            named.extend(
                self.layer_parameters().into_iter().map(|(name, shape)| (in_layer(layer, &name), shape)),
            );
        }
        named.push((FINAL_NORM.to_owned(), vec![self.hidden]));
        named.extend((!self.tied).then(|| (HEAD.to_owned(), table)));
        named.into_iter().map(|(name, shape)| Parameter { name, shape }).collect()
    }

    fn tables(&self) -> Vec<(String, Constant)> {
        let spec = Spec::new(DType::F32, [self.head_size / 2]);
        vec![(FREQUENCIES.to_owned(), Constant::listed(spec, self.rope.frequencies(self.head_size)))]
    }

    fn state(&self, precision: Precision, page_size: usize) -> StateLayout {
        let page = Spec::new(precision.cache, [self.kv_heads, page_size, self.head_size]);
        StateLayout { pages: vec![page; 2 * self.layers], recurrent: Vec::new() }
    }

    fn decode_bytes(&self, precision: Precision, lengths: &[usize]) -> usize {
        let read_whole =
            self.parameters().into_iter().filter(|parameter| self.tied || parameter.name != EMBEDDINGS);
        let weights: usize =
            read_whole.map(|parameter| Spec::new(precision.weights, parameter.shape).bytes()).sum();
        let in_view = |window: &Option<usize>| {
            lengths.iter().map(|&length| length.min(window.unwrap_or(length))).sum::<usize>()
        };
        let tokens: usize = self.windows.iter().map(in_view).sum();
        weights + tokens * 2 * self.kv_heads * self.head_size * precision.cache.size()
    }

    fn body(&self, graph: &mut Builder<'_>, step: &Step) -> Result<Value> {
        let table = graph.weight(EMBEDDINGS)?;
        let [embedded] = graph.program.call(&Gather, &[("table", table), ("indices", step.tokens)])?;
        (0..self.layers).try_fold(embedded, |stream, layer| self.layer(graph, step, layer, stream))
    }

    fn head(&self, graph: &mut Builder<'_>, stream: Value) -> Result<Value> {
        let weight = graph.weight(if self.tied { EMBEDDINGS } else { HEAD })?;
        let inputs = [("x", stream), ("norm_weight", graph.weight(FINAL_NORM)?), ("weight", weight)];
        graph.program.call(&self.linear(DType::F32), &inputs).map(|[logits]| logits)
    }
}
