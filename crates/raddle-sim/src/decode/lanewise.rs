//! Turns a function of one lane's operands into an operation on a warp.
//!
//! [`narrow`] and [`wide`] compile to vector code for each use, and serve the instructions that kernels
//! spend their time in. [`general`] makes a call for each lane, and serves the rest.

use std::array::from_fn;

use crate::code::Op;
use crate::registers::{Register, WARP_SIZE, each_lane};

/// For operands and results of up to 32 bits.
pub(super) fn narrow<const N: usize>(
    result: Register,
    operands: [Register; N],
    function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Op {
    Op::Compute(Box::new(move |registers, lanes| {
        let rows = operands.map(|operand| registers.row(operand.low));
        let mut values = [0; WARP_SIZE];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = function(from_fn(|index| rows[index][lane]));
        }
        registers.set_row(result.low, &values, lanes);
    }))
}

/// For operands and results of any width.
pub(super) fn wide<const N: usize>(
    result: Register,
    operands: [Register; N],
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Op {
    Op::Compute(Box::new(move |registers, lanes| {
        let rows = operands.map(|operand| (registers.row(operand.low), registers.row(operand.high)));
        let (mut low, mut high) = ([0; WARP_SIZE], [0; WARP_SIZE]);
        for lane in 0..WARP_SIZE {
            let value = function(from_fn(|i| u64::from(rows[i].0[lane]) | u64::from(rows[i].1[lane]) << 32));
            (low[lane], high[lane]) = (value as u32, (value >> 32) as u32);
        }
        registers.set_row(result.low, &low, lanes);
        registers.set_row(result.high, &high, lanes);
    }))
}

/// [`narrow`] or [`wide`], by the type, for a function whose low bits depend only on its operands' low bits.
macro_rules! by_width {
    ($ty:expr, $result:expr, $operands:expr, $function:expr) => {
        if $ty.bits() <= 32 {
            $crate::decode::lanewise::narrow($result, $operands, $function)
        } else {
            $crate::decode::lanewise::wide($result, $operands, $function)
        }
    };
}
pub(super) use by_width;

pub(super) fn general<const N: usize>(
    result: Register,
    operands: [Register; N],
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Op {
    several([result], operands, Box::new(move |values| [function(values)]))
}

type Function<const N: usize, const M: usize> = Box<dyn Fn([u64; N]) -> [u64; M] + Send + Sync>;

/// [`general`] for several results.
pub(super) fn several<const N: usize, const M: usize>(
    results: [Register; M],
    operands: [Register; N],
    function: Function<N, M>,
) -> Op {
    Op::Compute(Box::new(move |registers, lanes| {
        for lane in each_lane(lanes) {
            let values = function(from_fn(|index| registers.get(operands[index], lane)));
            results.iter().zip(values).for_each(|(&result, value)| registers.set(result, lane, value));
        }
    }))
}
