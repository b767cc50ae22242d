//! One lane's way to memory, and every check on that way.

use super::instructions::Bytes;
use super::turn::Turn;
use super::{Outcome, Stop};
use crate::Hazard;
use crate::code::{Access, AccessKind, Address, Space, Window};
use crate::memory::{GRANULE, Storage, byte_mask};
use crate::race::{Attempt, Conflict, Group, Intent, Stamp};

#[derive(Clone, Copy)]
pub(super) enum Place {
    /// A region of global memory.
    Global(usize),
    /// A shared variable.
    Shared(usize),
    Local,
    Parameters,
}

/// Bytes that are known to exist.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub place: Place,
    pub offset: usize,
    size: usize,
}

impl Turn<'_, '_> {
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        address: Address,
        access: &Access,
        lane: usize,
        size: usize,
    ) -> Outcome<(Bytes, Target)> {
        let target = self.locate(address, lane, size, size)?;
        self.judge(target, access, lane, Intent::Read)?;
        Ok((self.fetch(target, access, lane, Intent::Read)?, target))
    }

    #[inline(always)]
    pub(super) fn write(&mut self, access: &Access, lane: usize, bytes: &Bytes) -> Outcome<Target> {
        let target = self.locate(access.address, lane, access.size, access.size)?;
        self.judge(target, access, lane, Intent::Write)?;
        self.deposit(target, lane, bytes);
        Ok(target)
    }

    /// Finds `size` bytes at a lane's address, which must be a multiple of `alignment`.
    #[inline(always)]
    pub(super) fn locate(
        &self,
        address: Address,
        lane: usize,
        size: usize,
        alignment: usize,
    ) -> Outcome<Target> {
        let value = self.warp.registers.get(address.base, lane).wrapping_add(address.offset);
        let (window, offset) = match address.space {
            Space::Shared => (Window::Shared, u64::from(value as u32)),
            Space::Local | Space::Arguments => (Window::Local, value),
            Space::Parameters => (Window::Parameters, value),
            Space::Generic | Space::Global => {
                (Window::of(value), value.wrapping_sub(Window::of(value).start()))
            }
        };
        let found = match window {
            Window::Shared | Window::Local | Window::Parameters if address.space == Space::Global => None,
            Window::Shared => {
                let index = offset as usize / (2 * Window::SHARED_REACH);
                let variable = self.block.shared.get(index);
                variable.map(|(storage, _)| {
                    (
                        Place::Shared(index),
                        offset.wrapping_sub(Window::shared_start(index) as u64),
                        storage.bytes.len(),
                    )
                })
            }
            Window::Local => Some((Place::Local, offset, self.frame_end)),
            Window::Parameters => Some((Place::Parameters, offset, self.card.parameters.bytes.len())),
            _ => (self.card.global.find(window)).map(|index| {
                (Place::Global(index), offset, self.card.global.regions[index].buffer.range.len())
            }),
        };
        let Some((place, offset, length)) = found else {
            return Err(self.stop(
                Hazard::OutOfBounds,
                lane,
                format!("uses the address {value:#x}, which is in no buffer"),
            ));
        };
        let target = Target { place, offset: offset as usize, size };
        if target.offset.saturating_add(size) > length {
            Err(self.stop_at(
                target,
                Hazard::OutOfBounds,
                lane,
                "accesses",
                &format!("which has {length} bytes"),
            ))
        } else if target.offset & (alignment - 1) != 0 {
            Err(self.stop_at(
                target,
                Hazard::Misaligned,
                lane,
                "accesses",
                &format!("which is no multiple of {alignment}"),
            ))
        } else {
            Ok(target)
        }
    }

    /// Checks an access against the launch's rules and the accesses before it, and records it.
    #[inline(always)]
    pub(super) fn judge(&mut self, target: Target, access: &Access, lane: usize, intent: Intent) -> Outcome {
        let writes = intent != Intent::Read;
        let verb = if writes { "writes" } else { "reads" };
        let clock = &self.warp.clocks[lane];
        let (shadow, race, settled) = match target.place {
            Place::Parameters if writes => {
                return Err(self.stop_at(target, Hazard::ReadOnly, lane, verb, "which are constant"));
            }
            Place::Local | Place::Parameters => return Ok(()),
            Place::Shared(index) => {
                if let Some(counters) = &mut self.card.counters {
                    counters.touch_shared(lane, Window::shared_start(index) + target.offset, target.size);
                }
                (&mut self.block.shared[index].1, Hazard::SharedRace, self.block.synchronized)
            }
            Place::Global(index) => {
                let buffer = self.card.global.regions[index].buffer;
                if let Some(counters) = &mut self.card.counters {
                    counters.touch_global(
                        Window::Buffer(index).start() + (buffer.range.start + target.offset) as u64,
                    );
                }
                if writes && !buffer.writable {
                    return Err(self.stop_at(
                        target,
                        Hazard::ReadOnly,
                        lane,
                        verb,
                        "which the launch may only read",
                    ));
                }
                if self.card.launch.dependent && !buffer.early {
                    let reason = "which the previous kernel may still be using";
                    if access.non_coherent {
                        return Err(self.stop_at(target, Hazard::NonCoherent, lane, verb, reason));
                    } else if clock.time_of(Group::PreviousKernel) == 0 {
                        return Err(self.stop_at(target, Hazard::BeforeWait, lane, verb, reason));
                    }
                }
                if !buffer.writable {
                    return Ok(());
                }
                (&mut self.card.global.regions[index].shadow, Hazard::GlobalRace, 0)
            }
        };

        let time =
            if matches!(access.kind, AccessKind::Copy { .. }) { Stamp::IN_FLIGHT } else { self.card.now };
        let stamp = Stamp { warp: self.warp.id, lanes: 1 << lane, time, pc: self.pc as u32 };
        let (kernel, scope, non_coherent) = (self.card.kernel, access.order.scope, access.non_coherent);
        let attempt = Attempt { kernel, stamp, clock, intent, scope, non_coherent, race, settled };
        let outcome =
            shadow.visit(target.offset, target.size, attempt.overwrites(), |cell| attempt.enter(cell));
        outcome.map_err(|conflict| self.stop_for(conflict, target, lane, verb))
    }

    /// The bytes of a target, all of which something must have written.
    #[inline(always)]
    pub(super) fn fetch(
        &mut self,
        target: Target,
        access: &Access,
        lane: usize,
        intent: Intent,
    ) -> Outcome<Bytes> {
        let (storage, offset) = self.storage(target, lane);
        let used = byte_mask(offset, target.size) & access.used_bytes << (offset % GRANULE);
        let missing = storage.unwritten[offset / GRANULE] & used;
        let mut bytes = Bytes::default();
        match storage.bytes[offset..].first_chunk() {
            Some(chunk) => bytes = *chunk,
            None => bytes[..target.size].copy_from_slice(&storage.bytes[offset..][..target.size]),
        }
        let is_mistake = match target.place {
            Place::Global(_) | Place::Shared(_) => missing != 0,
            // Structs are copied with their padding.
            Place::Local => missing != 0 && missing == used && access.address.space != Space::Arguments,
            Place::Parameters => false,
        };
        if is_mistake {
            let verb = if intent == Intent::Read { "reads" } else { "updates" };
            return Err(self.stop_at(target, Hazard::Unwritten, lane, verb, "which nothing has written"));
        }
        Ok(bytes)
    }

    #[inline(always)]
    pub(super) fn deposit(&mut self, target: Target, lane: usize, bytes: &Bytes) {
        let (storage, offset) = self.storage(target, lane);
        storage.unwritten[offset / GRANULE] &= !byte_mask(offset, target.size);
        let place = &mut storage.bytes[offset..];
        let changed = match target.size {
            1 => replace::<1>(place, bytes),
            2 => replace::<2>(place, bytes),
            4 => replace::<4>(place, bytes),
            8 => replace::<8>(place, bytes),
            _ => replace::<GRANULE>(place, bytes),
        };
        self.card.changes += u64::from(changed && !matches!(target.place, Place::Local));
    }

    #[inline(always)]
    fn storage(&mut self, target: Target, lane: usize) -> (&mut Storage, usize) {
        match target.place {
            Place::Global(index) => {
                let region = &self.card.global.regions[index];
                (
                    &mut self.card.global.allocations[region.allocation],
                    region.buffer.range.start + target.offset,
                )
            }
            Place::Shared(index) => (&mut self.block.shared[index].0, target.offset),
            Place::Local => (&mut self.warp.stacks[lane].storage, target.offset),
            Place::Parameters => (&mut self.card.parameters, target.offset),
        }
    }

    /// Tells a target from all others that threads can synchronize through.
    #[inline]
    pub(super) fn location(&self, target: Target) -> (u64, Option<u32>) {
        let (start, owner) = match target.place {
            Place::Global(index) => (Window::Buffer(index).start(), None),
            Place::Shared(index) => (Window::shared_start(index) as u64, Some(self.warp.id.block())),
            Place::Local | Place::Parameters => (Window::Local.start(), Some(self.warp.id.block())),
        };
        (start + target.offset as u64, owner)
    }

    #[cold]
    fn stop_for(
        &self,
        Conflict { hazard, earlier, wrote }: Conflict,
        target: Target,
        lane: usize,
        verb: &str,
    ) -> Box<Stop> {
        let other = self.card.describe(earlier.warp, earlier.lanes, earlier.pc as usize);
        let reason = match hazard {
            Hazard::CopyInFlight => format!("while a copy by {other} is in flight"),
            Hazard::NonCoherent => format!("which {other} wrote in this launch"),
            _ => format!(
                "with nothing to order it after the {} by {other}",
                if wrote { "write" } else { "read" }
            ),
        };
        self.stop_at(target, hazard, lane, verb, &reason)
    }

    #[cold]
    fn stop_at(&self, target: Target, hazard: Hazard, lane: usize, verb: &str, reason: &str) -> Box<Stop> {
        let name = match target.place {
            Place::Global(index) => &self.card.global.regions[index].buffer.name,
            Place::Shared(index) => &self.card.kernel.shared[index].name,
            Place::Local => "local memory",
            Place::Parameters => "the parameters",
        };
        let detail = format!(
            "{verb} {} bytes at offset {} of `{name}`, {reason}",
            target.size, target.offset as isize
        );
        Box::new(Stop { buffer: Some(name.into()), ..*self.stop(hazard, lane, detail) })
    }
}

/// Stores the first `N` bytes, and says whether that changed any.
#[inline(always)]
fn replace<const N: usize>(place: &mut [u8], bytes: &Bytes) -> bool {
    let changed = place[..N] != bytes[..N];
    place[..N].copy_from_slice(&bytes[..N]);
    changed
}
