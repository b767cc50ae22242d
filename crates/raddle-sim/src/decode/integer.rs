//! Integer arithmetic.

use super::lanewise::{by_width, general, narrow, several, wide};
use super::reader::Reader;
use super::{Decoded, Refusal, known};
use crate::code::Op;
use crate::registers::Register;
use crate::types::Type;

/// Which part of a product is kept.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Low,
    High,
    Whole,
}

const PARTS: [(&str, Part); 3] = [("lo", Part::Low), ("hi", Part::High), ("wide", Part::Whole)];

pub(super) fn decode(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    let ty = r.integer_type()?;
    let carries_out = r.flag("cc");
    if carries_out || matches!(r.name, "addc" | "subc" | "madc") {
        return with_carry(r, ty, carries_out);
    }
    match r.name {
        "mul" | "mad" => return multiply(r, ty),
        "mul24" | "mad24" => return multiply_24(r, ty),
        "dp4a" | "dp2a" => return dot_product(r, ty),
        _ => {}
    }
    let (d, a) = (r.destination(ty)?, r.source(ty)?);
    match r.name {
        "neg" => return Ok(by_width!(ty, d, [a], |[a]| a.wrapping_neg())),
        "abs" => return Ok(general(d, [a], move |[a]| ty.value(a).unsigned_abs() as u64)),
        _ => {}
    }
    let operands = [a, r.source(ty)?];
    let saturates = ty == Type::Signed(32) && r.flag("sat");
    // PTX leaves the result of a division by zero open.
    const BY_ZERO: i128 = -1;
    Ok(match (r.name, saturates) {
        ("add", false) => by_width!(ty, d, operands, |[a, b]| a.wrapping_add(b)),
        ("sub", false) => by_width!(ty, d, operands, |[a, b]| a.wrapping_sub(b)),
        ("add", true) => general(d, operands, move |[a, b]| ty.saturate(ty.value(a) + ty.value(b))),
        ("sub", true) => general(d, operands, move |[a, b]| ty.saturate(ty.value(a) - ty.value(b))),
        ("min", false) => general(d, operands, move |[a, b]| ty.value(a).min(ty.value(b)) as u64),
        ("max", false) => general(d, operands, move |[a, b]| ty.value(a).max(ty.value(b)) as u64),
        ("div", false) => {
            general(d, operands, move |[a, b]| ty.value(a).checked_div(ty.value(b)).unwrap_or(BY_ZERO) as u64)
        }
        ("rem", false) => {
            general(d, operands, move |[a, b]| ty.value(a).checked_rem(ty.value(b)).unwrap_or(BY_ZERO) as u64)
        }
        ("sad", false) => general(d, [a, operands[1], r.source(ty)?], move |[a, b, c]| {
            c.wrapping_add(ty.value(a).abs_diff(ty.value(b)) as u64)
        }),
        _ => return Err(Refusal::Unknown),
    })
}

fn product(ty: Type, part: Part, a: u64, b: u64) -> u64 {
    let whole = ty.value(a).wrapping_mul(ty.value(b));
    (if part == Part::High { whole >> ty.bits() } else { whole }) as u64
}

/// The result and the operands of a product. One with no addend adds zero.
fn product_operands(r: &mut Reader<'_, '_>, ty: Type, sum: Type) -> Decoded<(Register, [Register; 3])> {
    let (d, [a, b]) = (r.destination(sum)?, r.sources([ty; 2])?);
    Ok((d, [a, b, if r.name.starts_with("mad") { r.source(sum)? } else { Register::ZERO }]))
}

fn multiply(r: &mut Reader<'_, '_>, ty: Type) -> Decoded<Op> {
    let part = r.one_of(&PARTS)?;
    known(part != Part::Whole || ty.bits() < 64)?;
    let (d, operands) =
        product_operands(r, ty, if part == Part::Whole { Type::Bits(2 * ty.bits()) } else { ty })?;
    Ok(match (part, ty) {
        (Part::Low, _) => by_width!(ty, d, operands, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        (Part::Whole, _) => {
            wide(d, operands, move |[a, b, c]| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c))
        }
        (Part::High, Type::Signed(32)) if r.flag("sat") => narrow(d, operands, move |[a, b, c]| {
            (product(ty, part, a.into(), b.into()) as i32).saturating_add(c as i32) as u32
        }),
        (Part::High, _) => general(d, operands, move |[a, b, c]| product(ty, part, a, b).wrapping_add(c)),
    })
}

fn multiply_24(r: &mut Reader<'_, '_>, ty: Type) -> Decoded<Op> {
    let shift = r.one_of(&[("lo", 0), ("hi", 16)])?;
    let factor = if ty.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) };
    let (d, operands) = product_operands(r, ty, ty)?;
    Ok(general(d, operands, move |[a, b, c]| (product(factor, Part::Whole, a, b) >> shift).wrapping_add(c)))
}

fn with_carry(r: &mut Reader<'_, '_>, ty: Type, carries_out: bool) -> Decoded<Op> {
    let (name, carry_in) =
        r.name.strip_suffix('c').map_or((r.name, Register::ZERO), |name| (name, Register::CARRY));
    known(matches!(name, "add" | "sub" | "mad"))?;
    let part = if name == "mad" { Some(r.one_of(&PARTS[..2])?) } else { None };
    let (d, [a, b, c]) = product_operands(r, ty, ty)?;
    let carry_out =
        if carries_out { Register { low: Register::CARRY.low, ..Register::SINK } } else { Register::SINK };
    let (unsigned, sign) = (Type::Unsigned(ty.bits()), if name == "sub" { -1 } else { 1 });
    let function = move |[a, b, c, carry]: [u64; 4]| {
        let (left, right) = part.map_or((a, b), |part| (product(ty, part, a, b), c));
        let sum = unsigned.value(left) + sign * (unsigned.value(right) + i128::from(carry));
        [sum as u64, (sum >> ty.bits() != 0).into()]
    };
    Ok(several([d, carry_out], [a, b, c, carry_in], Box::new(function)))
}

fn dot_product(r: &mut Reader<'_, '_>, left: Type) -> Decoded<Op> {
    let right = r.integer_type()?;
    let (terms, first) = if r.name == "dp4a" { (4, 0) } else { (2, r.one_of(&[("lo", 0), ("hi", 2)])?) };
    let field = |ty: Type, word: u64, bits: u32, index: u32| {
        (if ty.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) })
            .extend(word >> (bits * index))
    };
    let (d, operands) = (r.destination(Type::B32)?, r.sources([Type::B32; 3])?);
    Ok(general(d, operands, move |[a, b, c]| {
        let products =
            (0..terms).map(|i| field(left, a, 32 / terms, i).wrapping_mul(field(right, b, 8, first + i)));
        products.fold(c, u64::wrapping_add)
    }))
}
