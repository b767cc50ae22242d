//! The inner loops of the CPU operators, with the widest vectors that this processor has.
//!
//! Everything under a `with_simd` must be inlined into it, as only that function is compiled for those vectors.

mod products;
mod softmax;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use half::bf16;
pub(crate) use products::{dots, weighted_sums};
use pulp::Simd;
pub(crate) use softmax::SoftmaxSum;

/// A type that is widened to f32 in registers, as it is loaded.
pub(crate) trait Widen: Pod + Sync {
    fn widen(self) -> f32;
}

impl Widen for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Widen for bf16 {
    /// Unlike `to_f32`, this has no branch for NaN, so it becomes two vector instructions.
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// The whole vector at `start`.
#[inline(always)]
fn load<S: Simd, T: Widen>(values: &[T], start: usize) -> S::f32s {
    let mut vector = [S::f32s::zeroed()];
    for (lane, value) in
        cast_slice_mut::<_, f32>(&mut vector).iter_mut().zip(&values[start..start + S::F32_LANES])
    {
        *lane = value.widen();
    }
    vector[0]
}
