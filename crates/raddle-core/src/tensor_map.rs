//! The recipe of a Hopper tensor map, which becomes one once its tensor has an address.

pub use raddle_cuda::MapDimension;
use raddle_cuda::MapElement;

use crate::{Arg, DType, Result, invalid};

/// How the copy engine sees an operand or a workspace range, and the box that one copy moves.
///
/// A box whose rows have 32, 64 or 128 bytes is swizzled in shared memory, as `SwizzledTile` expects.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorMap {
    /// An [`Arg::Operand`], [`Arg::Early`] or [`Arg::Workspace`].
    pub base: Box<Arg>,
    /// The type of the elements.
    pub dtype: DType,
    /// Innermost first, like the kernel's coordinates.
    pub dimensions: Vec<MapDimension>,
}

impl TensorMap {
    /// Strides must be multiples of this many bytes.
    pub const ALIGNMENT: usize = 16;

    /// Starts with the innermost dimension, whose `size` elements are adjacent. A box takes `boxed` of them.
    pub fn new(base: Arg, dtype: DType, size: usize, boxed: usize) -> Self {
        Self { base: Box::new(base), dtype, dimensions: Vec::new() }.by(size, 1, boxed)
    }

    /// Adds the next dimension outward, with its stride in elements.
    #[must_use]
    pub fn by(mut self, size: usize, stride: usize, boxed: usize) -> Self {
        // The driver wants an aligned stride even where none is ever taken.
        let unused = size == 1 && !self.dimensions.is_empty();
        let stride_bytes = if unused { Self::ALIGNMENT } else { stride * self.dtype.size() };
        self.dimensions.push(MapDimension { size, stride_bytes, boxed });
        self
    }

    /// The driver's name for the type. The simulator asks too, so that it takes no map that a card would refuse.
    pub(crate) fn element(&self) -> Result<MapElement> {
        Ok(match self.dtype {
            DType::U8 => MapElement::U8,
            DType::I32 => MapElement::I32,
            DType::F16 => MapElement::F16,
            DType::BF16 => MapElement::BF16,
            DType::F32 => MapElement::F32,
            other => return Err(invalid!("a tensor map cannot hold {other}")),
        })
    }

    /// The width of the swizzle in bytes, or 0 for none.
    pub fn swizzle_bytes(&self) -> usize {
        let row_bytes = self.dimensions[0].boxed * self.dtype.size();
        if [32, 64, 128].contains(&row_bytes) { row_bytes } else { 0 }
    }
}

impl From<TensorMap> for Arg {
    fn from(map: TensorMap) -> Self {
        Self::TensorMap(map)
    }
}
