//! IEEE arithmetic on the bits of four formats, in every rounding mode.

use half::{bf16, f16};
pub(crate) use rustc_apfloat::Round;
use rustc_apfloat::ieee::{BFloat, Double, Half, Single};
use rustc_apfloat::{Float, FloatConvert};

pub(crate) const NEAREST: Round = Round::NearestTiesToEven;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    F16,
    BF16,
    F32,
    F64,
}

/// Evaluates an expression with `$soft` as the software type of a format, and gives the result's bits.
macro_rules! in_software {
    ($format:expr, $soft:ident => $result:expr) => {
        in_software!($format, $soft => $result, F16 Half, BF16 BFloat, F32 Single, F64 Double)
    };
    ($format:expr, $soft:ident => $result:expr, $($name:ident $type:ty),+) => {
        match $format {
            $(Format::$name => {
                type $soft = $type;
                $result.value.to_bits() as u64
            })+
        }
    };
}

impl Format {
    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Self::F16 | Self::BF16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    #[inline]
    pub fn sign(self) -> u64 {
        1 << (self.bits() - 1)
    }

    /// The NaN that a GPU makes.
    #[inline]
    pub fn nan(self) -> u64 {
        self.sign() - 1
    }

    #[inline]
    fn infinity(self) -> u64 {
        match self {
            Self::F16 => 0x7c00,
            Self::BF16 => 0x7f80,
            Self::F32 => 0x7f80_0000,
            Self::F64 => 0x7ff << 52,
        }
    }

    #[inline]
    pub fn is_nan(self, bits: u64) -> bool {
        bits & self.nan() > self.infinity()
    }

    /// Replaces a subnormal by the zero of its sign.
    #[inline]
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign() } else { bits }
    }

    /// Flushes a result that reached the least normal value only because subnormals round more coarsely.
    /// Cards round first as if the exponent had no limit, which `doubled` does by computing twice the result.
    pub fn flush_rounded(self, bits: u64, doubled: impl FnOnce() -> u64) -> u64 {
        let least_normal = 1 << self.infinity().trailing_zeros();
        let is_tiny = bits & self.nan() == least_normal && doubled() & self.nan() < 2 * least_normal;
        if is_tiny { bits & self.sign() } else { bits }
    }

    /// The exact value.
    #[inline]
    pub fn widen(self, bits: u64) -> f64 {
        match self {
            Self::F16 => widen_f16(bits as u16).into(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    #[inline]
    pub fn round(self, value: f64, round: Round) -> u64 {
        let single = value as f32;
        match (self, round) {
            (Self::F64, _) => value.to_bits(),
            _ if value.is_nan() => self.nan(),
            (Self::F32, NEAREST) => single.to_bits().into(),
            (Self::F16, NEAREST) if f64::from(single) == value => f16::from_f32(single).to_bits().into(),
            (Self::BF16, NEAREST) if f64::from(single) == value => bf16::from_f32(single).to_bits().into(),
            _ => self.round_in_software(value, round),
        }
    }

    fn round_in_software(self, value: f64, round: Round) -> u64 {
        let value = Double::from_bits(value.to_bits().into());
        in_software!(self, Soft => FloatConvert::<Soft>::convert_r(value, round, &mut false))
    }

    pub fn round_integer(self, value: i128, round: Round) -> u64 {
        match i32::try_from(value) {
            Ok(small) => self.round(small.into(), round),
            Err(_) => in_software!(self, Soft => Soft::from_i128_r(value, round)),
        }
    }

    pub fn add(self, a: u64, b: u64, round: Round) -> u64 {
        in_software!(self, Soft => soft::<Soft>(a).add_r(soft(b), round))
    }

    pub fn multiply(self, a: u64, b: u64, round: Round) -> u64 {
        in_software!(self, Soft => soft::<Soft>(a).mul_r(soft(b), round))
    }

    pub fn multiply_add(self, a: u64, b: u64, c: u64, round: Round) -> u64 {
        in_software!(self, Soft => soft::<Soft>(a).mul_add_r(soft(b), soft(c), round))
    }

    pub fn divide(self, a: u64, b: u64, round: Round) -> u64 {
        in_software!(self, Soft => soft::<Soft>(a).div_r(soft(b), round))
    }

    pub fn square_root(self, a: u64, round: Round) -> u64 {
        let value = self.widen(a);
        let nearest = self.round(value.sqrt(), NEAREST);
        // The sign of root² - value says which way it was rounded. Scaling keeps that from underflowing.
        let scale = if value < 1.0 { 2f64.powi(200) } else { 1.0 };
        let root = self.widen(nearest) * scale;
        let excess = root.mul_add(root, -value * scale * scale);
        match round {
            Round::TowardPositive if excess < 0.0 => nearest + 1,
            Round::TowardNegative | Round::TowardZero if excess > 0.0 => nearest - 1,
            _ => nearest,
        }
    }
}

fn soft<F: Float>(register: u64) -> F {
    F::from_bits(u128::from(register) & ((1 << F::BITS) - 1))
}

/// Free of branches and calls, so that loops over it become vector code.
#[inline]
pub(crate) fn widen_f16(bits: u16) -> f32 {
    const EXPONENT_GAP: f32 = f32::from_bits((127 + 112) << 23);
    let bits = u32::from(bits);
    let magnitude = (f32::from_bits((bits & 0x7fff) << 13) * EXPONENT_GAP).to_bits();
    let special = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits((bits & 0x8000) << 16 | magnitude | special)
}
