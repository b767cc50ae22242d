//! Comparisons and selection.

use std::cmp::Ordering;

use super::float::Finish;
use super::lanewise::{by_width, general, narrow, several};
use super::reader::Reader;
use super::{Decoded, Refusal, known};
use crate::code::{Combine, Op};
use crate::float::NEAREST;
use crate::registers::{Condition, Register, truth};
use crate::types::Type;

/// A comparison is the set of outcomes for which it holds.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

const COMPARISONS: [(&str, u8); 18] = [
    ("eq", EQUAL),
    ("ne", LESS | GREATER),
    ("lt", LESS),
    ("le", LESS | EQUAL),
    ("gt", GREATER),
    ("ge", GREATER | EQUAL),
    ("lo", LESS),
    ("ls", LESS | EQUAL),
    ("hi", GREATER),
    ("hs", GREATER | EQUAL),
    ("equ", EQUAL | UNORDERED),
    ("neu", LESS | GREATER | UNORDERED),
    ("ltu", LESS | UNORDERED),
    ("leu", LESS | EQUAL | UNORDERED),
    ("gtu", GREATER | UNORDERED),
    ("geu", GREATER | EQUAL | UNORDERED),
    ("num", LESS | EQUAL | GREATER),
    ("nan", UNORDERED),
];

pub(super) fn compare(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    let outcomes = r.one_of(&COMPARISONS)?;
    let combine = r.choose(&Combine::NAMES[3..]);
    let finish = Finish { flush: r.flag("ftz"), ..Finish::default() };
    let result = if r.name == "set" { r.ty()? } else { Type::Predicate };
    let ty = r.ty()?;
    let ([d, opposite], [a, b]) = (r.destinations(result)?, r.sources([ty; 2])?);
    if result == Type::Predicate
        && opposite == Register::SINK
        && combine.is_none()
        && ty.is_integer()
        && ty.bits() == 32
    {
        let bias = if ty.is_signed() { 0 } else { 1 << 31 };
        let [less, equal, greater] = [LESS, EQUAL, GREATER].map(|outcome| truth(outcomes & outcome != 0));
        return Ok(narrow(d, [a, b], move |[a, b]| {
            let (a, b) = ((a ^ bias) as i32, (b ^ bias) as i32);
            truth(a < b) & less | truth(a == b) & equal | truth(a > b) & greater
        }));
    }

    let other = match combine {
        Some(_) => r.condition()?,
        None => Condition { register: Register::ZERO, negated: false },
    };
    let combine = combine.unwrap_or(Combine::Or);
    let when_true = result.format().map_or(u64::MAX, |format| format.round(1.0, NEAREST));
    let is_pair = matches!(ty, Type::Pair(_));
    let function = move |[a, b, c]: [u64; 3]| {
        let holds = |a, b| outcomes & outcome(ty, finish, a, b) != 0;
        let first = holds(a, b);
        let second = if is_pair { holds(a >> 16, b >> 16) } else { !first };
        let [first, second] = [first, second].map(|holds| {
            combine.apply(Type::B32, holds.into(), ((c != 0) != other.negated).into()) * when_true
        });
        [if is_pair && result != Type::Predicate { first & 0xffff | second << 16 } else { first }, second]
    };
    Ok(several([d, opposite], [a, b, other.register], Box::new(function)))
}

#[inline]
fn outcome(ty: Type, finish: Finish, a: u64, b: u64) -> u8 {
    let ordering = match ty.format() {
        Some(format) => {
            format.widen(finish.operand(format, a)).partial_cmp(&format.widen(finish.operand(format, b)))
        }
        None => Some(ty.value(a).cmp(&ty.value(b))),
    };
    match ordering {
        Some(Ordering::Less) => LESS,
        Some(Ordering::Equal) => EQUAL,
        Some(Ordering::Greater) => GREATER,
        None => UNORDERED,
    }
}

pub(super) fn select(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    let ty = r.ty()?;
    let (d, operands) = (r.destination(ty)?, r.sources([ty, ty, Type::Predicate])?);
    Ok(by_width!(ty, d, operands, |[a, b, first]| if first != 0 { a } else { b }))
}

pub(super) fn classify(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    // A bit each for zero or normal, subnormal, infinite and NaN.
    let classes: u8 = r.one_of(&[
        ("normal", 0b0001),
        ("subnormal", 0b0010),
        ("finite", 0b0011),
        ("infinite", 0b0100),
        ("number", 0b0111),
        ("notanumber", 0b1000),
    ])?;
    let ty = r.ty()?;
    known(ty.bits() >= 32)?;
    let Type::Float(format) = ty else { return Err(Refusal::Unknown) };
    Ok(general(r.destination(Type::Predicate)?, [r.source(ty)?], move |[a]| {
        let (bits, value) = (ty.extend(a), format.widen(a));
        let class = [value.is_nan(), value.is_infinite(), format.flush(bits) != bits, true];
        let rank = class.iter().position(|&is| is).unwrap_or_default();
        truth(classes & 0b1000 >> rank != 0).into()
    }))
}
