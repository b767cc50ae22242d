//! A product as the persistent kernel takes it.

use raddle_core::{Arg, Launch, Result, invalid, require};

use super::{Epilogue, Problem, plan};
use crate::HALVES;
use crate::quant::gpu::{STRIP_ROWS, Strips};
use crate::quant::{Activations, Layout, Packing};

/// What `product_tasks.cuh` needs to know of a call.
pub(crate) struct ProductTask {
    /// Has the defines, the headers and the argument of `product.cuh`.
    pub launch: Launch,
    /// Names the weights' shape and format in a tuning table.
    pub label: String,
    pub rows: usize,
    pub k: usize,
    pub n: usize,
    pub pairs: usize,
    /// A task starts at a multiple of this many pairs.
    pub grain: usize,
    /// With packed weights, the bytes of a stage that has one unit of a tile for each of eight warps.
    pub stage_grain: Option<usize>,
    pub has_norm: bool,
    pub pairing: Pairing,
}

/// The results that one pair of weight rows makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pairing {
    Neighbours,
    Gated,
    Heads { kv_heads: usize, head_size: usize, normalized: bool },
}

impl ProductTask {
    /// What the argument calls the place for heads that await their norm.
    pub const UNFINISHED: &'static str = "unfinished";
}

impl Problem {
    /// The layout that all of a packed call's matrices must share.
    fn strips(&self) -> Result<Strips> {
        let of = |packing: Packing| {
            (packing.layout == Layout::Gpu && packing.order.is_none())
                .then(|| Strips::new(packing.format, self.k))
        };
        let all = Vec::from_iter(self.matrices().into_iter().map(|matrix| matrix.packing.and_then(of)));
        require!(
            self.op.activations == Activations::Unrounded,
            "it rounds activations to {}",
            self.op.activations
        );
        let shared = all[0].filter(|_| all.iter().all(|strips| *strips == all[0]));
        shared
            .ok_or_else(|| invalid!("a product's matrices differ in format, or have their columns reordered"))
    }

    /// The call as tasks, or the reason why it cannot be.
    pub(crate) fn task(&self) -> Result<ProductTask> {
        let Self { rows, k, n, weight, input, .. } = *self;
        let (pairing, cache) = match self.epilogue {
            Epilogue::Plain { .. } => (Pairing::Neighbours, weight),
            Epilogue::Gated => (Pairing::Gated, weight),
            Epilogue::Heads(super::Heads { kv_heads, head_size, normalized, cache, .. }) => {
                (Pairing::Heads { kv_heads, head_size, normalized }, cache)
            }
        };
        let strips = self.is_packed().then(|| self.strips()).transpose()?;
        require!(
            HALVES.contains(&weight) && cache == weight,
            "its weights are {weight}, and its cache {cache}"
        );
        require!(self.norm.is_some() || input == weight, "a product converts {input} with no norm");
        require!(k.is_multiple_of(8), "a product sums over {k} columns, which is no multiple of 8");
        let blank = Launch::new(source!("product.cuh"), "", [1; 3], 0);
        let scratch = [ProductTask::UNFINISHED, "partial_sums"].map(Arg::Operand);
        let launch = plan::complete(blank, self, scratch, 1).define("NORMALIZED", self.norm.is_some());
        let format =
            strips.map_or(String::new(), |strips| format!(" in {} bits by {}", strips.bits, strips.group));
        Ok(ProductTask {
            launch: match strips {
                Some(strips) => strips.define(launch).define("SPLIT", false),
                None => launch,
            },
            label: format!("{}x{k}{format}", self.weight_rows()),
            rows,
            k,
            n,
            pairs: self.pairs(),
            grain: strips.map_or(1, |_| STRIP_ROWS),
            stage_grain: strips.map(|strips| 2 * 8 * strips.unit_bytes()),
            has_norm: self.norm.is_some(),
            pairing,
        })
    }
}
