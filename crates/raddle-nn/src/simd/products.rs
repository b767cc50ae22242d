//! Small matrix products on one thread.

use std::array;

use pulp::{Arch, Simd, WithSimd};

use super::{Widen, load};

/// `out[a][b]` is the dot product of row `a` of `left` and row `b` of `right`, whose rows are `width` long.
///
/// Each row of `left` is read once for every few rows of `right`, so it is the one to come from memory.
pub(crate) fn dots<T: Widen>(left: &[T], right: &[f32], width: usize, out: &mut [f32]) {
    Arch::new().dispatch(Dots { left, right, width, out });
}

struct Dots<'a, T> {
    left: &'a [T],
    right: &'a [f32],
    width: usize,
    out: &'a mut [f32],
}

impl<T: Widen> Dots<'_, T> {
    /// The results of the rows `a` with the `B` rows from `b`. Each is summed in the same order, whatever block it is in.
    #[inline(always)]
    fn block<S: Simd, const A: usize, const B: usize>(&mut self, simd: S, a: [usize; A], b: usize) {
        let width = self.width;
        let left: [&[T]; A] = array::from_fn(|i| &self.left[a[i] * width..][..width]);
        let right: [&[f32]; B] = array::from_fn(|j| &self.right[(b + j) * width..][..width]);
        let mut sums = [[simd.splat_f32s(0.0); B]; A];
        let mut start = 0;
        while start + S::F32_LANES <= width {
            for (sums, left) in sums.iter_mut().zip(left) {
                let left = load::<S, T>(left, start);
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = simd.mul_add_e_f32s(left, load::<S, f32>(right, start), *sum);
                }
            }
            start += S::F32_LANES;
        }
        let pitch = self.right.len() / width;
        for (i, sums) in sums.into_iter().enumerate() {
            for (j, sum) in sums.into_iter().enumerate() {
                self.out[a[i] * pitch + b + j] = simd.reduce_sum_f32s(sum);
            }
        }
        for column in start..width {
            for (i, left) in left.iter().enumerate() {
                for (j, right) in right.iter().enumerate() {
                    self.out[a[i] * pitch + b + j] += left[column].widen() * right[column];
                }
            }
        }
    }

    /// Twelve sums and their operands fit the sixteen registers of AVX2.
    #[inline(always)]
    fn band<S: Simd, const A: usize>(&mut self, simd: S, a: [usize; A]) {
        let count = self.right.len() / self.width;
        let whole = count - count % 3;
        for b in (0..whole).step_by(3) {
            self.block::<S, A, 3>(simd, a, b);
        }
        for b in whole..count {
            self.block::<S, A, 1>(simd, a, b);
        }
    }
}

impl<T: Widen> WithSimd for Dots<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let count = self.left.len() / self.width;
        // A band takes one row from each quarter. Its reads are then four long streams, which the processor
        // prefetches far better than neighbouring rows that share a page.
        let quarter = count / 4;
        for a in 0..quarter {
            self.band(simd, [a, a + quarter, a + 2 * quarter, a + 3 * quarter]);
        }
        for a in 4 * quarter..count {
            self.band(simd, [a]);
        }
    }
}

/// Row `r` of `out` is the sum of the `rows`, each times its factor in row `r` of `factors`. Both `rows` and
/// `out` are `width` wide.
pub(crate) fn weighted_sums(factors: &[f32], rows: &[f32], width: usize, out: &mut [f32]) {
    Arch::new().dispatch(WeightedSums { factors, rows, width, out });
}

struct WeightedSums<'a> {
    factors: &'a [f32],
    rows: &'a [f32],
    width: usize,
    out: &'a mut [f32],
}

impl WithSimd for WeightedSums<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        const VECTORS: usize = 4;
        let Self { factors, rows, width, out } = self;
        for (factors, out) in factors.chunks(rows.len() / width).zip(out.chunks_mut(width)) {
            let (blocks, _) = S::as_mut_simd_f32s(out).0.as_chunks_mut::<VECTORS>();
            let mut start = 0;
            for block in blocks {
                let mut sums = [simd.splat_f32s(0.0); VECTORS];
                for (&factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
                    let part = &row[start..start + VECTORS * S::F32_LANES];
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.mul_add_e_f32s(
                            simd.splat_f32s(factor),
                            load::<S, f32>(part, i * S::F32_LANES),
                            *sum,
                        );
                    }
                }
                *block = sums;
                start += VECTORS * S::F32_LANES;
            }
            let rest = &mut out[start..];
            if !rest.is_empty() {
                rest.fill(0.0);
                for (factor, row) in factors.iter().zip(rows.chunks_exact(width)) {
                    rest.iter_mut().zip(&row[start..]).for_each(|(sum, value)| *sum += factor * value);
                }
            }
        }
    }
}
