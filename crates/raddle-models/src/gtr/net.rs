//! The steps that all parts of the network are made of.

use raddle_core::{Constant, DType, Device, Op, Program, Spec, Tensor, Value};
use raddle_nn::{Activation, Conv2d, Linear, Norm, Rowwise};

use crate::error::Result;
use crate::state_dict::StateDict;

pub struct Net<'a> {
    pub program: Program,
    pub weights: &'a StateDict,
    /// Of the products' operands.
    pub dtype: DType,
    pub place: &'a dyn Fn(&Tensor) -> raddle_core::Result<Tensor>,
}

/// A product's weights on the host, with a row for each output. A filter's row has its channels last.
pub struct Layer {
    pub rows: usize,
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
}

impl Layer {
    /// The rows of several, which all have a bias or get one of zeros.
    pub fn stacked(layers: &[Self]) -> Self {
        let bias = layers
            .iter()
            .flat_map(|layer| layer.bias.clone().unwrap_or_else(|| vec![0.0; layer.rows]))
            .collect();
        let weight = layers.iter().flat_map(|layer| &layer.weight).copied().collect();
        Self { rows: layers.iter().map(|layer| layer.rows).sum(), weight, bias: Some(bias) }
    }

    /// The one product that is `first` and then this.
    pub fn after(&self, first: &Self) -> Self {
        let columns = first.weight.len() / first.rows;
        let (mut weight, mut bias) =
            (vec![0.0; self.rows * columns], self.bias.clone().unwrap_or_else(|| vec![0.0; self.rows]));
        for ((row, bias), factors) in
            weight.chunks_mut(columns).zip(&mut bias).zip(self.weight.chunks(first.rows))
        {
            for (factor, inner) in
                factors.iter().zip(first.weight.chunks(columns)).filter(|(factor, _)| **factor != 0.0)
            {
                row.iter_mut().zip(inner).for_each(|(sum, value)| *sum += factor * value);
            }
            *bias += factors
                .iter()
                .zip(first.bias.iter().flatten())
                .map(|(factor, inner)| factor * inner)
                .sum::<f32>();
        }
        Self { rows: self.rows, weight, bias: Some(bias) }
    }

    /// The part that reads these columns, with no bias.
    pub fn columns(&self, range: std::ops::Range<usize>) -> Self {
        let weight = self
            .weight
            .chunks(self.weight.len() / self.rows)
            .flat_map(|row| &row[range.clone()])
            .copied()
            .collect();
        Self { rows: self.rows, weight, bias: None }
    }
}

impl Net<'_> {
    /// Has a GPU run the calls that `build` makes beside those of the main branch.
    pub fn aside<T>(&mut self, branch: usize, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.program.switch_to(branch)?;
        let built = build(self)?;
        self.program.switch_to(0)?;
        Ok(built)
    }

    /// The linear layer `name`, which must be `[rows, columns]`.
    pub fn layer(&self, name: &str, [rows, columns]: [usize; 2], has_bias: bool) -> Result<Layer> {
        let bias = has_bias.then(|| self.weights.values(&format!("{name}.bias"), &[rows])).transpose()?;
        Ok(Layer { rows, weight: self.weights.values(&format!("{name}.weight"), &[rows, columns])?, bias })
    }

    /// The square convolution `name`.
    pub fn filters(&self, name: &str, [rows, channels, side]: [usize; 3], has_bias: bool) -> Result<Layer> {
        let (stored, taps) =
            (self.weights.values(&format!("{name}.weight"), &[rows, channels, side, side])?, side * side);
        let weight = stored
            .chunks(channels * taps)
            .flat_map(|filter| (0..filter.len()).map(move |at| filter[at % channels * taps + at / channels]));
        let bias = has_bias.then(|| self.weights.values(&format!("{name}.bias"), &[rows])).transpose()?;
        Ok(Layer { rows, weight: weight.collect(), bias })
    }

    pub fn constant(&mut self, values: &[f32], shape: &[usize], dtype: DType) -> Result<Value> {
        let rounded = Device::Cpu.load(&[Constant::stored(Tensor::from_slice(values, shape)?, dtype)])?;
        Ok(self.program.bind(&(self.place)(&rounded[0])?))
    }

    pub fn spec(&self, value: Value) -> Result<Spec> {
        Ok(self.program.spec(value)?.clone())
    }

    /// The size of a value's last axis.
    pub fn width(&self, value: Value) -> Result<usize> {
        Ok(self.program.spec(value)?.shape().last().copied().unwrap_or(1))
    }

    /// The elements of `value` from number `first` on, with these sizes and steps.
    pub fn view<const N: usize>(
        &mut self,
        value: Value,
        first: usize,
        shape: [usize; N],
        strides: [usize; N],
    ) -> Result<Value> {
        let dtype = self.spec(value)?.dtype();
        Ok(self.program.view(value, first * dtype.size(), Spec::new(dtype, shape).strided(&strides)?)?)
    }

    /// A dense value in another shape.
    pub fn reshaped(&mut self, value: Value, shape: &[usize]) -> Result<Value> {
        Ok(self.program.view(value, 0, Spec::new(self.spec(value)?.dtype(), shape))?)
    }

    /// A dense value as `[rows, width]`.
    pub fn rows(&mut self, value: Value) -> Result<Value> {
        let width = self.width(value)?;
        self.reshaped(value, &[self.spec(value)?.elements() / width, width])
    }

    /// Some columns of the rows of a square grid, as a picture.
    pub fn picture(&mut self, rows: Value, side: usize, columns: std::ops::Range<usize>) -> Result<Value> {
        let pitch = self.spec(rows)?.strides()[0];
        self.view(rows, columns.start, [1, side, side, columns.len()], [0, side * pitch, pitch, 1])
    }

    pub fn call<O: Op>(&mut self, op: &O, inputs: &[(&str, Option<Value>)]) -> Result<Value> {
        let inputs = Vec::from_iter(inputs.iter().filter_map(|&(name, value)| Some((name, value?))));
        Ok(self.program.call(op, &inputs).map(|[out]| out)?)
    }

    pub fn linear(
        &mut self,
        x: Value,
        layer: &Layer,
        residual: Option<Value>,
        output: DType,
    ) -> Result<Value> {
        let weight = self.constant(&layer.weight, &[layer.rows, self.width(x)?], self.dtype)?;
        let bias =
            layer.bias.as_ref().map(|bias| self.constant(bias, &[layer.rows], self.dtype)).transpose()?;
        let x = self.rows(x)?;
        self.call(
            &Linear::new(output),
            &[("x", Some(x)), ("weight", Some(weight)), ("bias", bias), ("residual", residual)],
        )
    }

    /// The weights get the type of `x`. The kernel's side follows from the padding, which keeps the size.
    pub fn conv(&mut self, op: Conv2d, x: Value, layer: &Layer, gate: Option<Value>) -> Result<Value> {
        let (side, dtype) = (2 * op.padding[0][0] + 1, self.spec(x)?.dtype());
        let weight =
            self.constant(&layer.weight, &[layer.rows, side, side, self.width(x)? / op.groups], dtype)?;
        let bias = layer.bias.as_ref().map(|bias| self.constant(bias, &[layer.rows], dtype)).transpose()?;
        self.call(&op, &[("x", Some(x)), ("weight", Some(weight)), ("bias", bias), ("gate", gate)])
    }

    /// A linear layer and SiLU, in the type of `x`.
    pub fn hidden(&mut self, x: Value, name: &str, rows: usize) -> Result<Value> {
        let (spec, width) = (self.spec(x)?, self.width(x)?);
        let (line, layer) = (
            self.reshaped(x, &[1, 1, spec.elements() / width, width])?,
            self.layer(name, [rows, width], true)?,
        );
        self.conv(
            Conv2d { activation: Activation::Silu, ..Conv2d::padded(0, self.dtype) },
            line,
            &layer,
            None,
        )
    }

    /// `x` is dense unless it has the operator's five axes.
    pub fn rowwise(&mut self, op: Rowwise, mut x: Value, others: &[(&str, Option<Value>)]) -> Result<Value> {
        if let (spec, width) = (self.spec(x)?, self.width(x)?)
            && spec.shape().len() != 5
        {
            x = self.reshaped(x, &[1, 1, 1, spec.elements() / width, width])?;
        }
        self.call(&op, &[&[("x", Some(x))], others].concat())
    }

    /// The layer norm `name`, with the rest of `op`.
    pub fn norm(
        &mut self,
        op: Rowwise,
        x: Value,
        name: &str,
        others: &[(&str, Option<Value>)],
    ) -> Result<Value> {
        let (width, mut inputs) = (self.width(x)?, others.to_vec());
        for part in ["weight", "bias"] {
            let values = self.weights.values(&format!("{name}.{part}"), &[width])?;
            inputs.push((part, Some(self.constant(&values, &[width], DType::F32)?)));
        }
        self.rowwise(Rowwise { norm: Norm::Layer, ..op }, x, &inputs)
    }

    /// `x + addend` in the products' type.
    pub fn operand(&mut self, x: Value, addend: Option<Value>) -> Result<Value> {
        if addend.is_none() && self.spec(x)?.dtype() == self.dtype {
            return Ok(x);
        }
        self.rowwise(Rowwise::copy(self.dtype), x, &[("addend", addend)])
    }

    /// Has `parts`, which were made with a pitch of all their widths, written side by side.
    pub fn side_by_side(&mut self, parts: &[Value]) -> Result<Value> {
        let (mut placed, mut width) = (Vec::new(), 0);
        for &part in parts {
            placed.push((part, width * self.dtype.size()));
            width += self.width(part)?;
        }
        Ok(self.program.join(Spec::new(self.dtype, [self.spec(parts[0])?.shape()[0], width]), &placed)?)
    }
}
