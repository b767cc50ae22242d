//! The types of PTX.

use crate::float::Format;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Predicate,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two 16-bit values in one register.
    Pair(Format),
}

impl Type {
    pub const B32: Self = Self::Bits(32);
    pub const B64: Self = Self::Bits(64);
    pub const F32: Self = Self::Float(Format::F32);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::BF16),
            "f32" => Self::F32,
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Pair(Format::F16),
            "bf16x2" => Self::Pair(Format::BF16),
            _ => {
                let (letter, digits) = name.split_at_checked(1)?;
                let bits = digits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
                match letter {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Pair(_) => 32,
        }
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    #[inline]
    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Bits(_) | Self::Unsigned(_) | Self::Signed(_))
    }

    /// The format of the value, or of each of its halves.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Float(format) | Self::Pair(format) => Some(format),
            _ => None,
        }
    }

    /// The low bits of a register, extended by the type's sign. What lies above them is arbitrary.
    #[inline]
    pub fn extend(self, register: u64) -> u64 {
        let unused = 64 - self.bits();
        let raised = register << unused;
        if self.is_signed() { (raised as i64 >> unused) as u64 } else { raised >> unused }
    }

    /// The integer that a register holds.
    #[inline]
    pub fn value(self, register: u64) -> i128 {
        let extended = self.extend(register);
        if self.is_signed() { i128::from(extended as i64) } else { i128::from(extended) }
    }

    /// The nearest integer that the type has.
    #[inline]
    pub fn saturate(self, value: i128) -> u64 {
        let end = 1i128 << (self.bits() - u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -end } else { 0 }, end - 1) as u64
    }
}
