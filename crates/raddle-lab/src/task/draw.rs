//! One set of inputs with the right answer to it, and the ways in which inputs are made awkward.

use std::fmt;

use fastrand::Rng;
use raddle_core::check::{Deviation, worst};
use raddle_core::{Access, Constant, DType, Device, Result, Spec, Tensor, invalid, require};

use super::{Origin, Room, Task, Workload};

/// How inputs differ from those that the task's author gave. Zeros stay, so that a triangle is still one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    AsGiven,
    /// Values of one sign get both.
    Signed,
    Large,
    /// Enough to overflow an exponential.
    Huge,
    Small,
    /// Far from zero and close to each other, so that differences of squares cancel.
    Shifted,
    /// A short run holds all the largest values.
    Clustered,
}

impl Style {
    /// Those that change one input.
    pub const HARSH: [Self; 5] = [Self::Large, Self::Huge, Self::Small, Self::Shifted, Self::Clustered];

    fn apply(self, tensor: &Tensor, rng: &mut Rng) -> Result<Tensor> {
        let (dtype, mut values) = (tensor.spec().dtype(), values_of(tensor)?);
        let nonzero = || values.iter().copied().filter(|value| *value != 0.0 && value.is_finite());
        let count = nonzero().count().max(1) as f64;
        let (mean, peak) = (nonzero().sum::<f64>() / count, nonzero().map(f64::abs).fold(0.0, f64::max));
        let spread = (nonzero().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
        let is_signed = nonzero().any(|value| value < 0.0) && nonzero().any(|value| value > 0.0);
        let run = rng.usize(..values.len().max(1));
        let mut between = |low: f64, high: f64| low * (high / low).powf(rng.f64());
        let (factor, offset) = match self {
            Self::Signed if !is_signed => (2.0, -2.0 * mean),
            Self::AsGiven | Self::Signed => (1.0, 0.0),
            Self::Large => (between(3.0, 30.0), 0.0),
            Self::Huge | Self::Clustered => (between(200.0, 1000.0), 0.0),
            Self::Small => (between(1.0 / 64.0, 1.0 / 8.0), 0.0),
            // A 16-bit type has no digits to spare for more.
            Self::Shifted => {
                (1.0, spread * between(1.0, 2.0) * if dtype == DType::F32 { 128.0 } else { 4.0 })
            }
        };
        let factor = if dtype == DType::F16 { factor.min((3e4 / peak).max(1.0)) } else { factor };
        let changed = if self == Self::Clustered { run..values.len().min(run + 4) } else { 0..values.len() };
        values[changed]
            .iter_mut()
            .filter(|value| **value != 0.0)
            .for_each(|value| *value = *value * factor + offset);
        Ok(Device::Cpu.load(&[Constant::listed(tensor.spec().clone(), values)])?.remove(0))
    }
}

impl fmt::Display for Style {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase().replace("asgiven", "plain"))
    }
}

/// All elements in the order of memory, with those in any gaps.
pub(super) fn values_of(tensor: &Tensor) -> Result<Vec<f64>> {
    Device::Cpu.load(&[Constant::stored(tensor.span(), DType::F64)])?[0].to_vec()
}

pub(crate) struct Draw {
    pub inputs: Vec<Tensor>,
    /// Every operand after the call.
    pub expected: Vec<Tensor>,
    /// For each operand; see [`Case::tolerance`](raddle_core::check::Case::tolerance).
    pub tolerances: Vec<f64>,
    /// Whether an output whose rows are too short to give a scale is taken as one row.
    pub pools_short_rows: bool,
}

impl Draw {
    /// The element of the written operands that is furthest off, with its operand's place.
    pub fn worst(&self, workload: &Workload, got: &[Tensor]) -> Result<Option<(usize, Deviation)>> {
        const SHORTEST_ROW: usize = 16;
        let mut all = Vec::new();
        for (place, slot) in
            workload.operands.iter().enumerate().filter(|(_, slot)| slot.access != Access::In)
        {
            let (shape, mut pair) =
                (slot.spec.shape(), [&got[place], &self.expected[place]].map(Tensor::clone));
            let is_pooled = self.pools_short_rows && shape.last().is_none_or(|&width| width < SHORTEST_ROW);
            if is_pooled {
                pair = pair.map(|tensor| tensor.span());
            }
            let Some(mut deviation) = worst(&pair[0], &pair[1], self.tolerances[place])? else { continue };
            if is_pooled {
                let (index, strides) = (deviation.position[0], slot.spec.strides());
                deviation.position =
                    strides.iter().zip(shape).map(|(stride, size)| index / stride % size).collect();
            }
            all.push((place, deviation));
        }
        Ok(all.into_iter().max_by(|a, b| a.1.share.total_cmp(&b.1.share)))
    }

    /// The largest error in `got`, as a share of the tolerance.
    pub fn share(&self, workload: &Workload, got: &[Tensor]) -> Result<f64> {
        Ok(self.worst(workload, got)?.map_or(0.0, |(_, deviation)| deviation.share))
    }
}

impl Task {
    /// New inputs in `style`, or why there are none to judge by. `turn` 0 changes the first input, and others any.
    pub(crate) fn draw(
        &self,
        workload: &Workload,
        style: Style,
        turn: usize,
        rng: &mut Rng,
    ) -> Result<std::result::Result<Draw, String>> {
        let given = self.inputs(workload, rng.u64(..1 << 31))?;
        // An operator's recipe may keep an input within its domain. Those around 0 and 1 have none.
        let is_free = |place: &usize| match &workload.origin {
            Origin::Case(case) => {
                case.inputs[*place].spread().is_some_and(|(center, _)| center == 0.0 || center == 1.0)
            }
            Origin::Problem(..) => true,
        };
        let mut free =
            Vec::from_iter((0..given.len()).filter(|&place| workload.operands[place].varied).filter(is_free));
        if turn > 0 {
            rng.shuffle(&mut free);
        }
        let singles = free.iter().take(4).map(std::slice::from_ref);
        let choices = match style {
            Style::AsGiven => vec![&[][..]],
            Style::Signed => [&free[..]].into_iter().chain(singles.filter(|_| free.len() > 1)).collect(),
            _ => singles.take(2).collect(),
        };
        let mut unfit = "it has no input that may be changed".to_owned();
        for places in choices {
            let mut inputs = given.clone();
            for &place in places {
                inputs[place] = style.apply(&given[place], rng)?;
            }
            match self.solve(workload, inputs)? {
                Ok(mut draw) => {
                    // The same roundings in a sum weigh more when its terms share a large part.
                    if style == Style::Shifted {
                        let inexact = draw.tolerances.iter_mut().filter(|tolerance| **tolerance > 0.0);
                        inexact.for_each(|tolerance| *tolerance = tolerance.max(2e-4));
                    }
                    return Ok(Ok(draw));
                }
                Err(reason) => unfit = reason,
            }
        }
        Ok(Err(unfit))
    }
}

/// Refuses a problem that a kernel could pass without computing it.
pub(super) fn audit(task: &Task) -> Result<()> {
    let (name, first, rng) = (task.name(), &task.targets[0], &mut Rng::with_seed(0));
    let small = task.resized(first, first.free.len().saturating_sub(1), Room::SIMULATOR, rng, |_| true);
    let workload = if Room::SIMULATOR.holds(first) { first } else { small.as_ref().unwrap_or(first) };
    let mut draws = Vec::new();
    for style in [Style::AsGiven, Style::AsGiven, Style::Signed, Style::Large] {
        match task.draw(workload, style, 0, rng)? {
            Ok(draw) => draws.push(draw),
            Err(reason) => require!(style != Style::AsGiven, "{name} is refused: {reason}"),
        }
    }

    // Each output is judged alone, so that one which is worth computing makes the problem so.
    let mut shortcuts = Vec::new();
    for (place, slot) in workload.operands.iter().enumerate().filter(|(_, slot)| slot.access == Access::Out) {
        let passes = |answer: &dyn Fn(&Draw) -> Result<Tensor>| -> Result<bool> {
            for draw in &draws {
                let mut got = draw.expected.clone();
                got[place] = answer(draw)?;
                if draw.share(workload, &got)? > 1.0 {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let copy = |input: &Tensor| {
            let converted = Device::Cpu.load(&[Constant::stored(input.span(), slot.spec.dtype())])?.remove(0);
            converted.view(0, Spec::clone(&slot.spec))
        };
        let mut shortcut = None;
        if passes(&|_| Device::Cpu.zeros(slot.spec.clone()))? {
            shortcut = Some("zeros".to_owned());
        } else if passes(&|_| Ok(draws[0].expected[place].clone()))? {
            shortcut = Some("one answer for all inputs".to_owned());
        }
        for (from, input) in
            workload.inputs().enumerate().filter(|(_, input)| input.spec.elements() == slot.spec.elements())
        {
            if shortcut.is_none() && passes(&|draw| copy(&draw.inputs[from]))? {
                shortcut = Some(format!("a copy of `{}`", input.name));
            }
        }
        let Some(shortcut) = shortcut else { return Ok(()) };
        shortcuts.push(format!("{shortcut} would pass as `{}`", slot.name));
    }
    Err(invalid!("{name} is refused: {}; make its result depend on its inputs", shortcuts.join(", and ")))
}
