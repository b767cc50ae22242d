//! Vector clocks with one entry for a whole block or warp, so that they stay small.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::registers::{Lanes, each_lane};

pub(crate) type Time = u32;

/// A warp of a launch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WarpId(u32);

impl WarpId {
    const IN_BLOCK: u32 = 32;

    pub fn new(block: u32, index: usize) -> Self {
        Self(block * Self::IN_BLOCK + index as u32)
    }

    #[inline]
    pub fn block(self) -> u32 {
        self.0 / Self::IN_BLOCK
    }

    /// A lane's index in its block.
    pub fn thread(self, lane: usize) -> u32 {
        self.0 % Self::IN_BLOCK * Lanes::BITS + lane as u32
    }
}

/// Threads that a clock knows about together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    PreviousKernel,
    Block(u32),
    Warp(WarpId),
    Thread(WarpId, u8),
}

/// For each group, the time before which all its accesses happen before the clock's owner. Clones are cheap.
#[derive(Clone, Default)]
pub(crate) struct Clock(Option<Rc<BTreeMap<Group, Time>>>);

impl Clock {
    #[inline]
    pub fn time_of(&self, group: Group) -> Time {
        self.0.as_ref().and_then(|times| times.get(&group).copied()).unwrap_or(0)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether one is a clone of the other.
    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Rc::as_ptr) == other.0.as_ref().map(Rc::as_ptr)
    }

    pub fn advance(&mut self, group: Group, time: Time) {
        if self.time_of(group) < time {
            Rc::make_mut(self.0.get_or_insert_default()).insert(group, time);
        }
    }

    /// Advances a whole block, which makes the entries of its parts redundant.
    pub fn advance_block(&mut self, block: u32, time: Time) {
        let times = Rc::make_mut(self.0.get_or_insert_default());
        times.retain(
            |group, _| !matches!(group, Group::Warp(warp) | Group::Thread(warp, _) if warp.block() == block),
        );
        times.insert(Group::Block(block), time);
    }

    #[inline]
    pub fn join(&mut self, other: &Self) {
        match &other.0 {
            Some(_) if self.is_empty() => *self = other.clone(),
            Some(times) if !self.is(other) => {
                times.iter().for_each(|(&group, &time)| self.advance(group, time))
            }
            _ => {}
        }
    }

    /// One of `lanes` whose access at `time` is not ordered before the owner.
    pub fn unordered(&self, warp: WarpId, lanes: Lanes, time: Time) -> Option<usize> {
        if time < self.time_of(Group::Block(warp.block())) || time < self.time_of(Group::Warp(warp)) {
            return None;
        }
        each_lane(lanes).find(|&lane| time >= self.time_of(Group::Thread(warp, lane as u8)))
    }
}
