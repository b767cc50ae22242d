use std::fmt;

use crate::DType;

/// The element type and shape of a dense, row-major tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    dtype: DType,
    shape: Vec<usize>,
}

impl Spec {
    /// Describes a tensor of `shape`, outermost dimension first.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements. It saturates, so that an absurd shape fails where it is allocated.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| size.saturating_mul(count))
    }

    /// The size in bytes, saturating like [`Spec::elements`].
    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.size())
    }

    /// `count` of these, side by side along a new first dimension.
    pub fn stacked(&self, count: usize) -> Self {
        Self::new(self.dtype, [&[count], self.shape()].concat())
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
