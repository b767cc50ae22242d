//! Asynchronous copies. The bytes move at once, but count as in flight until their thread has waited for them.

use std::convert::Infallible;

use super::Outcome;
use super::access::{Intent, Place, Target};
use super::turn::Turn;
use crate::Hazard;
use crate::code::{Access, Address, CopyExtent};
use crate::memory::GRANULE;
use crate::race::Stamp;
use crate::registers::{Lanes, WARP_SIZE, each_lane};

/// The copies of one instruction.
struct Flight {
    lanes: Lanes,
    size: usize,
    /// For each lane, the number of its group, and the shared variable and offset that it writes.
    copies: [(u32, u16, u32); WARP_SIZE],
}

#[derive(Default)]
pub(super) struct Copies {
    flights: Vec<Flight>,
    committed: [u32; WARP_SIZE],
}

impl Copies {
    pub fn commit(&mut self, lanes: Lanes) {
        each_lane(lanes).for_each(|lane| self.committed[lane] += 1);
    }
}

impl Turn<'_, '_> {
    pub(super) fn start_copies(
        &mut self,
        access: &Access,
        source: Address,
        extent: CopyExtent,
        lanes: Lanes,
    ) -> Outcome {
        let size = access.size;
        let mut flight = Flight { lanes, size, copies: Default::default() };
        for lane in each_lane(lanes) {
            let read = match extent {
                CopyExtent::Bytes(count) => self.warp.registers.row(count.low)[lane] as usize,
                CopyExtent::NothingIf(ignores) => {
                    size * usize::from(self.warp.registers.holds(ignores) >> lane & 1 == 0)
                }
            };
            if read > size {
                return Err(self.stop(
                    Hazard::Trap,
                    lane,
                    format!("reads {read} bytes for a copy of {size}"),
                ));
            }
            let mut bytes = [0; GRANULE];
            if read == size {
                bytes = self.read(source, access, lane, size)?.0;
            } else if read > 0 {
                // Only the start must be aligned, and only the bytes that are read need exist.
                self.locate(source, lane, read, size)?;
                for (index, byte) in bytes[..read].iter_mut().enumerate() {
                    let address = Address { offset: source.offset.wrapping_add(index as u64), ..source };
                    *byte = self.read(address, access, lane, 1)?.0[0];
                }
            }
            let target = self.write(access, lane, Intent::Copy, &bytes)?;
            if let Target { place: Place::Shared(variable), offset, .. } = target {
                flight.copies[lane] = (self.warp.copies.committed[lane], variable as u16, offset as u32);
            }
        }
        self.warp.copies.flights.push(flight);
        Ok(())
    }

    /// Lands all but the `pending` latest groups of each lane, or every copy.
    pub(super) fn wait_for_copies(&mut self, pending: Option<u32>, lanes: Lanes) {
        let (Copies { flights, committed }, now) = (&mut self.warp.copies, self.card.now);
        for flight in flights.iter_mut() {
            for lane in each_lane(flight.lanes & lanes) {
                let (group, variable, offset) = flight.copies[lane];
                if pending.is_some_and(|pending| committed[lane] - group <= pending) {
                    continue;
                }
                flight.lanes &= !(1 << lane);
                let (_, shadow) = &mut self.block.shared[usize::from(variable)];
                let Ok(()) = shadow.visit::<Infallible>(offset as usize, flight.size, false, |cell| {
                    let in_flight =
                        cell.writes.all().iter_mut().filter(|write| write.time == Stamp::IN_FLIGHT);
                    in_flight.for_each(|write| write.time = now);
                    Ok(())
                });
            }
        }
        flights.retain(|flight| flight.lanes != 0);
    }
}
