//! Decides whether an access may follow those that a cell remembers.

use super::{Cell, Clock, Stamp, Time};
use crate::code::{Op, Scope};
use crate::registers::each_lane;
use crate::{Hazard, Kernel};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    Write,
    /// A read and a write in one.
    Update,
}

/// One lane's access.
pub(crate) struct Attempt<'a> {
    pub kernel: &'a Kernel,
    pub stamp: Stamp,
    pub clock: &'a Clock,
    pub intent: Intent,
    /// None for a plain access.
    pub scope: Option<Scope>,
    pub non_coherent: bool,
    /// What a race is called in this memory.
    pub race: Hazard,
    /// Accesses before this time are ordered before every thread that can reach the memory.
    pub settled: Time,
}

/// An earlier access that an attempt may not follow.
pub(crate) struct Conflict {
    pub hazard: Hazard,
    pub earlier: Stamp,
    pub wrote: bool,
}

impl Attempt<'_> {
    /// Whether it leaves no trace of the accesses before it.
    #[inline]
    pub fn overwrites(&self) -> bool {
        self.intent != Intent::Read && self.scope.is_none()
    }

    /// Checks the attempt against a cell, and records it there.
    #[inline]
    pub fn enter(&self, cell: &mut Cell) -> Result<(), Conflict> {
        let unsettled = |earlier: &&Stamp| earlier.time >= self.settled;
        for write in cell.writes.all().iter().filter(unsettled) {
            match self.compare(write, true) {
                Err(conflict) if conflict.hazard == self.race && self.follows_an_observer(write, cell) => {}
                outcome => outcome?,
            }
        }
        if self.intent == Intent::Read {
            cell.reads.add(self.stamp, self.settled);
            return Ok(());
        }
        cell.reads.all().iter().filter(unsettled).try_for_each(|read| self.compare(read, false))?;
        if self.overwrites() {
            cell.reads.clear();
            cell.writes.clear();
        } else if self.intent == Intent::Update {
            // An atomic has observed these writes, so whatever follows it follows them.
            cell.writes
                .retain(|write| self.scope_of(write) != self.scope || !self.both_strong(write, &self.stamp));
        }
        cell.writes.add(self.stamp, self.settled);
        Ok(())
    }

    #[inline]
    fn compare(&self, earlier: &Stamp, wrote: bool) -> Result<(), Conflict> {
        let own = &self.stamp;
        let others = if earlier.warp == own.warp { earlier.lanes & !own.lanes } else { earlier.lanes };
        let (hazard, lanes) = if earlier.time == Stamp::IN_FLIGHT {
            (Hazard::CopyInFlight, earlier.lanes)
        } else if self.non_coherent {
            (Hazard::NonCoherent, earlier.lanes)
        } else if others == 0 || self.scope.is_some() && self.both_strong(earlier, own) {
            return Ok(());
        } else {
            let Some(lane) = self.clock.unordered(earlier.warp, others, earlier.time) else { return Ok(()) };
            (self.race, 1 << lane)
        };
        Err(Conflict { hazard, earlier: Stamp { lanes, ..*earlier }, wrote })
    }

    /// Whether a strong read saw `write` and is ordered before this attempt, as when a thread resets the flag
    /// that it has waited for. Time advances after each strong write, so a later time means a later read.
    #[cold]
    fn follows_an_observer(&self, write: &Stamp, cell: &Cell) -> bool {
        let mut observers =
            cell.reads.all().iter().filter(|read| read.time > write.time && self.both_strong(write, read));
        observers.any(|read| {
            let is_own = read.warp == self.stamp.warp && read.lanes & self.stamp.lanes != 0;
            is_own
                || each_lane(read.lanes)
                    .any(|lane| self.clock.unordered(read.warp, 1 << lane, read.time).is_none())
        })
    }

    fn scope_of(&self, stamp: &Stamp) -> Option<Scope> {
        let Op::Memory(access) = &self.kernel.instructions[stamp.pc as usize].op else { return None };
        access.order.scope
    }

    /// Whether two accesses are atomic with respect to each other: both strong, and each in the other's scope.
    fn both_strong(&self, a: &Stamp, b: &Stamp) -> bool {
        let reaches = |scope| scope == Scope::Device || a.warp.block() == b.warp.block();
        [a, b].iter().all(|stamp| self.scope_of(stamp).is_some_and(reaches))
    }
}
