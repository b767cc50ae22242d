//! Floating-point arithmetic.
//!
//! Approximate instructions give the correctly rounded result, which is within the error that PTX allows them.
//! A product and a sum are never fused.

use super::lanewise::{general, narrow};
use super::reader::Reader;
use super::{Decoded, Refusal, known};
use crate::code::Op;
use crate::float::{Format, NEAREST, Round};
use crate::registers::Register;
use crate::types::Type;

/// What happens to operands before, and to a result after, the arithmetic itself.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Finish {
    pub flush: bool,
    pub saturate: bool,
    pub relu: bool,
}

impl Finish {
    pub fn read(r: &mut Reader<'_, '_>) -> Self {
        Self { flush: r.flag("ftz"), saturate: r.flag("sat"), relu: r.flag("relu") }
    }

    #[inline]
    pub fn operand(self, format: Format, register: u64) -> u64 {
        let bits = Type::Float(format).extend(register);
        if self.flush { format.flush(bits) } else { bits }
    }

    #[inline]
    pub fn result(self, format: Format, bits: u64) -> u64 {
        if format.is_nan(bits) {
            if self.saturate { 0 } else { format.nan() }
        } else if (self.saturate || self.relu) && bits & format.sign() != 0 {
            0
        } else if self.saturate {
            bits.min(format.round(1.0, NEAREST))
        } else {
            self.operand(format, bits)
        }
    }
}

type Scalar = Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>;

pub(super) fn decode(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    let ty = r.ty()?;
    let format = ty.format().ok_or(Refusal::Unknown)?;
    let finish = Finish::read(r);
    let rounds = matches!(r.name, "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rcp" | "sqrt");
    let round = if rounds { r.rounding() } else { None };
    let count = match r.name {
        "mad" | "fma" => 3,
        "add" | "sub" | "mul" | "div" | "min" | "max" | "copysign" => 2,
        _ => 1,
    };
    let (d, mut operands) = (r.destination(ty)?, [Register::ZERO; 3]);
    for operand in &mut operands[..count] {
        *operand = r.source(ty)?;
    }
    if ty == Type::F32
        && finish == Finish::default()
        && round.is_none_or(|round| round == NEAREST)
        && let Some(op) = native(r.name, d, operands)
    {
        return Ok(op);
    }

    let scalar = match r.name {
        "abs" | "neg" | "copysign" => return Ok(each_half(ty, d, operands, of_sign(r.name, format, finish))),
        "min" | "max" => extreme(format, r.name == "max", r.flag("NaN")),
        "add" | "sub" | "mul" => rounded(r.name, format, round.unwrap_or(NEAREST), finish)?,
        _ => match round {
            Some(round) => rounded(r.name, format, round, finish)?,
            None => approximate(r, format, finish)?,
        },
    };
    let finished =
        move |values: [u64; 3]| finish.result(format, scalar(values.map(|v| finish.operand(format, v))));
    Ok(each_half(ty, d, operands, Box::new(finished)))
}

fn each_half(ty: Type, d: Register, operands: [Register; 3], scalar: Scalar) -> Op {
    match ty {
        Type::Pair(_) => {
            general(d, operands, move |values| scalar(values) | scalar(values.map(|v| v >> 16)) << 16)
        }
        _ => general(d, operands, scalar),
    }
}

/// The commonest f32 instructions, on the host's own arithmetic.
fn native(name: &str, d: Register, [a, b, c]: [Register; 3]) -> Option<Op> {
    let float = f32::from_bits;
    let bits = |value: f32| if value.is_nan() { Format::F32.nan() as u32 } else { value.to_bits() };
    Some(match name {
        "add" => narrow(d, [a, b], move |[a, b]| bits(float(a) + float(b))),
        "sub" => narrow(d, [a, b], move |[a, b]| bits(float(a) - float(b))),
        "mul" => narrow(d, [a, b], move |[a, b]| bits(float(a) * float(b))),
        "fma" => narrow(d, [a, b, c], move |[a, b, c]| bits(float(a).mul_add(float(b), float(c)))),
        _ => return None,
    })
}

fn of_sign(name: &str, format: Format, finish: Finish) -> Scalar {
    let sign = format.sign();
    match name {
        "abs" => Box::new(move |[a, ..]| finish.operand(format, a) & !sign),
        "neg" => Box::new(move |[a, ..]| finish.operand(format, a) ^ sign),
        _ => Box::new(move |[a, b, _]| a & sign | b & (sign - 1)),
    }
}

/// Negative zero is the lesser zero.
fn extreme(format: Format, greatest: bool, spreads_nan: bool) -> Scalar {
    let rank = move |bits: u64| {
        if bits & format.sign() == 0 { bits as i64 } else { !((bits & format.nan()) as i64) }
    };
    Box::new(move |[a, b, _]| match (format.is_nan(a), format.is_nan(b)) {
        (true, _) | (_, true) if spreads_nan => format.nan(),
        (true, _) => b,
        (_, true) => a,
        _ if (rank(a) > rank(b)) == greatest => a,
        _ => b,
    })
}

fn rounded(name: &str, format: Format, round: Round, finish: Finish) -> Decoded<Scalar> {
    let scalar: Scalar = match name {
        "add" => Box::new(move |[a, b, _]| format.add(a, b, round)),
        "sub" => Box::new(move |[a, b, _]| format.add(a, b ^ format.sign(), round)),
        "mul" => Box::new(move |[a, b, _]| format.multiply(a, b, round)),
        "mad" | "fma" => Box::new(move |[a, b, c]| format.multiply_add(a, b, c, round)),
        "div" => Box::new(move |[a, b, _]| format.divide(a, b, round)),
        "rcp" => Box::new(move |[a, ..]| format.divide(format.round(1.0, NEAREST), a, round)),
        "sqrt" => Box::new(move |[a, ..]| format.square_root(a, round)),
        _ => return Err(Refusal::Unknown),
    };
    // A sum that small is exact, and a root is never that small.
    if !finish.flush || matches!(name, "add" | "sub" | "sqrt") {
        return Ok(scalar);
    }
    let factor = if name == "rcp" { 0.5 } else { 2.0 };
    let scaled = move |bits| format.round(format.widen(bits) * factor, NEAREST);
    Ok(Box::new(move |[a, b, c]| {
        format.flush_rounded(scalar([a, b, c]), || scalar([scaled(a), b, scaled(c)]))
    }))
}

fn approximate(r: &mut Reader<'_, '_>, format: Format, finish: Finish) -> Decoded<Scalar> {
    let full_range = r.name == "div" && r.flag("full");
    known(full_range || r.flag("approx"))?;
    let function: fn(f64, f64) -> f64 = match r.name {
        "div" if full_range => |a, b| a / b,
        // It multiplies by a reciprocal, which is flushed.
        "div" => |a, b| if b.abs() > 2f64.powi(126) { a * 0f64.copysign(b) } else { a / b },
        "rcp" => |a, _| a.recip(),
        "sqrt" => |a, _| a.sqrt(),
        "rsqrt" => |a, _| a.sqrt().recip(),
        "sin" => |a, _| a.sin(),
        "cos" => |a, _| a.cos(),
        "lg2" => |a, _| a.log2(),
        "ex2" => |a, _| a.exp2(),
        "tanh" => |a, _| a.tanh(),
        _ => return Err(Refusal::Unknown),
    };
    // The fast f64 forms look at the upper half of their operand only.
    let seen = if format == Format::F64 && finish.flush { u64::MAX << 32 } else { u64::MAX };
    Ok(Box::new(move |[a, b, _]| format.round(function(format.widen(a & seen), format.widen(b)), NEAREST)))
}
