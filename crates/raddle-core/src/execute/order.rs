//! Which of a program's plans must end before which, where they are on different branches.

use super::planned::Planned;
use crate::{Access, Program};

/// For each branch, a bound on the numbers of its plans.
pub(super) type Marks = [usize; Program::BRANCHES];

/// A plan's place among the others.
pub(super) struct Turn {
    pub branch: usize,
    /// The plans of other branches that it waits for.
    pub after: Vec<usize>,
    /// The plans below these marks have ended when it starts.
    pub ended: Marks,
}

pub(super) fn turns(program: &Program, plans: &[Planned<'_>]) -> Vec<Turn> {
    let mut turns: Vec<Turn> = Vec::with_capacity(plans.len());
    let mut latest = [Marks::default(); Program::BRANCHES];
    for (index, planned) in plans.iter().enumerate() {
        let branch = program.steps[planned.call].branch;
        let (mut ended, mut after) = (latest[branch], Vec::new());
        // From the latest back, since a wait for one plan covers all that it waited for.
        for (earlier, turn) in turns.iter().enumerate().rev() {
            if earlier >= ended[turn.branch] && conflict(program, &plans[earlier], planned) {
                ended = std::array::from_fn(|other| ended[other].max(turn.ended[other]));
                ended[turn.branch] = earlier + 1;
                after.push(earlier);
            }
        }
        latest[branch] = ended;
        latest[branch][branch] = index + 1;
        turns.push(Turn { branch, after, ended });
    }
    turns
}

/// Whether one writes storage that the other uses. A view counts as all of its value.
fn conflict(program: &Program, first: &Planned<'_>, second: &Planned<'_>) -> bool {
    let share_storage = |slots: [usize; 2]| {
        let [a, b] = slots.map(|slot| program.home(slot).0);
        let tensors = program.slots[a].tensor.as_ref().zip(program.slots[b].tensor.as_ref());
        a == b || tensors.is_some_and(|(a, b)| a.overlaps(b))
    };
    first.operands.iter().any(|&(_, a, ours)| {
        second
            .operands
            .iter()
            .any(|&(_, b, theirs)| [ours, theirs] != [Access::In; 2] && share_storage([a, b]))
    })
}
