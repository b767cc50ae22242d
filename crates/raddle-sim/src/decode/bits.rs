//! Logic, shifts and bit fields.

use super::lanewise::{by_width, general, narrow, wide};
use super::reader::Reader;
use super::{Decoded, Refusal, known};
use crate::code::Op;
use crate::registers::Register;
use crate::types::Type;

const B32: Type = Type::B32;

pub(super) fn decode(r: &mut Reader<'_, '_>) -> Decoded<Op> {
    let ty = r.ty()?;
    let is_logic = matches!(r.name, "and" | "or" | "xor" | "not");
    known(ty.is_integer() || is_logic && ty == Type::Predicate)?;
    let counts = matches!(r.name, "popc" | "clz" | "bfind");
    let (d, a) = (r.destination(if counts { B32 } else { ty })?, r.source(ty)?);
    let (bits, unsigned) = (ty.bits(), Type::Unsigned(ty.bits()));
    Ok(match r.name {
        "and" => by_width!(ty, d, [a, r.source(ty)?], |[a, b]| a & b),
        "or" => by_width!(ty, d, [a, r.source(ty)?], |[a, b]| a | b),
        "xor" => by_width!(ty, d, [a, r.source(ty)?], |[a, b]| a ^ b),
        "not" => by_width!(ty, d, [a], |[a]| !a),
        "cnot" => general(d, [a], move |[a]| (ty.extend(a) == 0).into()),
        "lop3" => {
            let ([b, c], table) = (r.sources([ty; 2])?, r.literal()?);
            general(d, [a, b, c], move |operands| look_up(table, operands))
        }
        "shl" | "shr" => shift(r.name == "shl", ty, d, [a, r.source(B32)?]),
        "shf" => {
            let left = r.one_of(&[("l", true), ("r", false)])?;
            let clamps = r.one_of(&[("clamp", true), ("wrap", false)])?;
            narrow(d, [a, r.source(B32)?, r.source(B32)?], move |[low, high, count]| {
                let (both, count) =
                    (u64::from(high) << 32 | u64::from(low), if clamps { count.min(32) } else { count % 32 });
                (if left { both << count >> 32 } else { both >> count }) as u32
            })
        }
        "popc" => general(d, [a], move |[a]| unsigned.extend(a).count_ones().into()),
        "clz" => general(d, [a], move |[a]| (unsigned.extend(a).leading_zeros() - (64 - bits)).into()),
        "brev" => general(d, [a], move |[a]| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let as_shift = r.flag("shiftamt");
            general(d, [a], move |[a]| {
                let value = ty.value(a);
                let highest = (if value < 0 { !value } else { value }).checked_ilog2();
                highest.map_or(u32::MAX, |place| if as_shift { bits - 1 - place } else { place }).into()
            })
        }
        "bfe" => general(d, [a, r.source(B32)?, r.source(B32)?], move |[a, start, length]| {
            let field = (ty.value(a) >> (start as u8).min(64)) as u64;
            match (u32::from(length as u8).min(64), ty.is_signed()) {
                (0, _) => 0,
                (length, true) => Type::Signed(length).extend(field),
                (length, false) => Type::Unsigned(length).extend(field),
            }
        }),
        "bfi" => {
            let [b, start, length] = r.sources([ty, B32, B32])?;
            general(d, [a, b, start, length], |[field, base, start, length]| {
                let (start, length) = (u32::from(start as u8), u32::from(length as u8));
                let mask = (!u64::MAX.unbounded_shl(length)).unbounded_shl(start);
                field.unbounded_shl(start) & mask | base & !mask
            })
        }
        "prmt" => narrow(d, [a, r.source(B32)?, r.source(B32)?], permute),
        _ => return Err(Refusal::Unknown),
    })
}

/// Counts beyond the width shift everything out.
fn shift(left: bool, ty: Type, d: Register, operands: [Register; 2]) -> Op {
    match (left, ty.bits(), ty.is_signed()) {
        (true, ..=32, _) => narrow(d, operands, |[a, count]| a.unbounded_shl(count)),
        (true, ..) => wide(d, operands, |[a, count]| a.unbounded_shl(count as u32)),
        (false, 32, false) => narrow(d, operands, |[a, count]| a.unbounded_shr(count)),
        (false, 32, true) => narrow(d, operands, |[a, count]| (a as i32).unbounded_shr(count) as u32),
        (false, ..) => general(d, operands, move |[a, count]| ty.value(a).unbounded_shr(count as u32) as u64),
    }
}

/// Each bit of the result is the bit of `table` that the operands' bits number.
fn look_up(table: u64, [a, b, c]: [u64; 3]) -> u64 {
    let when = |value: u64, set: u32| if set != 0 { value } else { !value };
    let rows = (0..8).filter(|row| table >> row & 1 == 1);
    rows.fold(0, |result, row| result | when(a, row & 4) & when(b, row & 2) & when(c, row & 1))
}

fn permute([low, high, selectors]: [u32; 3]) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(std::array::from_fn(|index| {
        let selector = (selectors >> (4 * index)) as usize;
        let byte = bytes[selector & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    }))
}
