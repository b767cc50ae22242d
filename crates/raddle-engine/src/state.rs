//! What the device remembers of one sequence.

use raddle_core::{DType, Device, Result, Spec, Tensor};
use raddle_models::architecture::StateLayout;

use crate::Model;

/// The tokens on a page.
const PAGE_SIZE: usize = 64;
/// The pages grow by at most this much at a time, which bounds the memory that is held but not needed.
const GROWTH_BYTES: usize = 128 << 20;

/// The pages and recurrent slots of one sequence. Its pages lie in order, so a token's slot is its position.
pub(crate) struct State {
    device: Device,
    layout: StateLayout,
    most_pages: usize,
    pub pages: Vec<Tensor>,
    pub recurrent: Vec<Tensor>,
    pub page_table: Tensor,
}

impl State {
    pub fn new(model: &Model) -> Result<Self> {
        let layout = model.architecture.state(model.precision, PAGE_SIZE);
        Self::with_layout(model.device.clone(), layout, model.context())
    }

    fn with_layout(device: Device, layout: StateLayout, context: usize) -> Result<Self> {
        let zeros =
            |specs: &[Spec]| specs.iter().map(|spec| device.zeros(spec.stacked(1))).collect::<Result<_>>();
        Ok(Self {
            pages: zeros(&layout.pages)?,
            recurrent: zeros(&layout.recurrent)?,
            page_table: page_table(&device, 1)?,
            most_pages: context.div_ceil(PAGE_SIZE),
            device,
            layout,
        })
    }

    /// The tokens that fit.
    pub fn capacity(&self) -> usize {
        self.page_table.spec().elements() * PAGE_SIZE
    }

    /// Makes room for `tokens`, and keeps the first `kept`. It replaces the tensors one at a time, so if no
    /// program holds the old ones, it never needs room for two copies.
    pub fn grow(&mut self, tokens: usize, kept: usize) -> Result<()> {
        let page_bytes: usize = self.layout.pages.iter().map(Spec::bytes).sum();
        let step = 1 << (GROWTH_BYTES / page_bytes.max(1)).max(1).ilog2();
        let count = tokens.div_ceil(PAGE_SIZE).next_multiple_of(step).min(self.most_pages);
        let used = 0..kept.div_ceil(PAGE_SIZE);
        for (pages, spec) in self.pages.iter_mut().zip(&self.layout.pages) {
            let larger = self.device.zeros(spec.stacked(count))?;
            if kept > 0 {
                larger.rows(used.clone())?.copy_from(&pages.rows(used.clone())?)?;
            }
            *pages = larger;
        }
        self.page_table = page_table(&self.device, count)?;
        Ok(())
    }

    /// Goes back from `length` tokens to at most `wanted`, and gives how many are left.
    pub fn rewind(&self, length: usize, wanted: usize) -> Result<usize> {
        if self.recurrent.is_empty() || (wanted == length && length > 0) {
            return Ok(wanted);
        }
        self.recurrent.iter().try_for_each(|slot| slot.fill_bytes(0)).map(|()| 0)
    }
}

fn page_table(device: &Device, pages: usize) -> Result<Tensor> {
    let table = device.zeros(Spec::new(DType::I32, [1, pages]))?;
    table.write(&Vec::from_iter(0..pages as i32))?;
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pages of 32 MiB, so that four make one step of growth.
    fn state(recurrent: Vec<Spec>) -> State {
        let layout = StateLayout { pages: vec![Spec::new(DType::I32, [4 << 20]); 2], recurrent };
        State::with_layout(Device::Cpu, layout, 10 * PAGE_SIZE).unwrap()
    }

    #[test]
    fn pages_grow_in_steps_up_to_the_context_and_keep_their_tokens() {
        let mut state = state(Vec::new());
        let first_word = |state: &State| state.pages[1].view(0, Spec::new(DType::I32, [1])).unwrap();
        first_word(&state).write(&[7]).unwrap();
        for (tokens, pages) in [(PAGE_SIZE + 1, 4), (4 * PAGE_SIZE + 1, 8), (9 * PAGE_SIZE, 10)] {
            state.grow(tokens, 1).unwrap();
            assert_eq!(state.page_table.to_vec::<i32>().unwrap(), Vec::from_iter(0..pages));
            assert_eq!(first_word(&state).to_vec::<i32>().unwrap(), [7]);
        }
    }

    #[test]
    fn recurrent_state_goes_on_or_starts_again() {
        assert_eq!(state(Vec::new()).rewind(9, 4).unwrap(), 4);
        let state = state(vec![Spec::new(DType::I32, [1])]);
        for (length, wanted, kept, slot) in [(9, 9, 9, 7), (9, 4, 0, 0), (0, 0, 0, 0)] {
            state.recurrent[0].write(&[7]).unwrap();
            assert_eq!(state.rewind(length, wanted).unwrap(), kept);
            assert_eq!(state.recurrent[0].to_vec::<i32>().unwrap(), [slot]);
        }
    }
}
