//! Tensor maps, which tell Hopper's copy engine how to walk a tensor.

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

use super::{Gpu, Result};
use crate::CudaError;

/// One dimension of a tensor map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct MapDimension {
    /// Its elements.
    pub size: usize,
    /// The step from one to the next.
    pub stride_bytes: usize,
    /// The elements of it that one copy moves, at most 256.
    pub boxed: usize,
}

/// The types that the copy engine tells apart, which matters when it adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum MapElement {
    U8,
    I32,
    F16,
    BF16,
    F32,
}

const MOST_DIMENSIONS: usize = 5;

impl Gpu {
    /// The bytes of the map of the tensor at `address`. Dimensions come innermost first.
    pub fn tensor_map(
        &self,
        address: u64,
        element: MapElement,
        dimensions: &[MapDimension],
        swizzle_bytes: usize,
    ) -> Result<Vec<u8>> {
        let refusal =
            |cause: String| CudaError::Invalid(format!("no tensor map has {dimensions:?}: {cause}"));
        if dimensions.len() > MOST_DIMENSIONS {
            return Err(refusal(format!("the limit is {MOST_DIMENSIONS} dimensions")));
        }
        let field = |of: fn(&MapDimension) -> usize| -> [u64; MOST_DIMENSIONS] {
            std::array::from_fn(|index| dimensions.get(index).map_or(1, of) as u64)
        };
        let (sizes, strides) = (field(|dim| dim.size), field(|dim| dim.stride_bytes));
        let boxed = field(|dim| dim.boxed).map(|extent| u32::try_from(extent).unwrap_or(u32::MAX));
        let element = match element {
            MapElement::U8 => DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            MapElement::I32 => DataType::CU_TENSOR_MAP_DATA_TYPE_INT32,
            MapElement::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            MapElement::BF16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            MapElement::F32 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        };
        let swizzle = match swizzle_bytes {
            32 => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            64 => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            128 => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        self.context().enter()?;
        // SAFETY: the arrays cover the rank, and the driver only records the address.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                &mut map,
                element,
                dimensions.len() as u32,
                address as *mut _,
                sizes.as_ptr(),
                strides[1..].as_ptr(),
                boxed.as_ptr(),
                [1; MOST_DIMENSIONS].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }
        .map_err(|error| refusal(error.to_string()))?;
        Ok(map.opaque.iter().flat_map(|word| word.to_ne_bytes()).collect())
    }
}
