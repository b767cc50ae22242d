//! Places a program's temporaries and workspaces in one arena, reusing what is dead.

use std::ops::Range;

use super::order::{Marks, Turn, turns};
use super::planned::Planned;
use crate::{Plan, Program};

pub(super) struct Layout {
    /// The offset of each temporary, by slot.
    pub slots: Vec<usize>,
    /// The offset of each plan's workspace.
    pub workspaces: Vec<usize>,
    pub bytes: usize,
    /// The order of the plans, on which the reuse relies.
    pub turns: Vec<Turn>,
}

impl Layout {
    pub fn new(program: &Program, plans: &[Planned<'_>]) -> Self {
        let (turns, mut users) = (turns(program, plans), vec![Marks::default(); program.slots.len()]);
        for (index, (planned, turn)) in plans.iter().zip(&turns).enumerate() {
            planned
                .operands
                .iter()
                .for_each(|&(_, slot, _)| users[program.home(slot).0][turn.branch] = index + 1);
        }

        let mut heap = Heap::default();
        let mut slots = vec![None; program.slots.len()];
        let mut workspaces = Vec::with_capacity(plans.len());
        for (index, (Planned { operands, plan, .. }, turn)) in plans.iter().zip(&turns).enumerate() {
            let homes = operands.iter().map(|&(_, slot, _)| program.home(slot).0);
            for slot in homes.filter(|&slot| program.slots[slot].tensor.is_none()) {
                let bytes = program.slots[slot].spec.bytes();
                slots[slot].get_or_insert_with(|| heap.place(bytes, users[slot], turn));
            }
            let alone = std::array::from_fn(|branch| if branch == turn.branch { index + 1 } else { 0 });
            workspaces.push(heap.place(plan.workspace_bytes, alone, turn));
        }
        Self {
            slots: slots.into_iter().map(Option::unwrap_or_default).collect(),
            workspaces,
            bytes: heap.peak,
            turns,
        }
    }
}

#[derive(Default)]
struct Heap {
    /// Ranges by their start, each with the plans that use it. A range is dead for one branch sooner than for another,
    /// so it stays here until a later one has taken its place.
    taken: Vec<(Range<usize>, Marks)>,
    peak: usize,
}

impl Heap {
    /// Takes the first gap that fits, for the plan with `turn` and then its other `users`.
    fn place(&mut self, bytes: usize, users: Marks, turn: &Turn) -> usize {
        let is_live = |users: &Marks| users.iter().zip(&turn.ended).any(|(last, ended)| last > ended);
        let mut start = 0usize;
        for (range, _) in self.taken.iter().filter(|(_, users)| is_live(users)) {
            if range.start.saturating_sub(start) >= bytes {
                break;
            }
            start = start.max(range.end.checked_next_multiple_of(Plan::ALIGNMENT).unwrap_or(usize::MAX));
        }
        let end = start.saturating_add(bytes);
        if bytes > 0 {
            self.taken.retain(|(range, _)| range.start < start || range.end > end);
            self.taken
                .insert(self.taken.partition_point(|(range, _)| range.start < start), (start..end, users));
        }
        self.peak = self.peak.max(end);
        start
    }
}
