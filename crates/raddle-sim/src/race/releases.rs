//! Synchronization through memory: fences, and acquire and release operations, with their scopes.

use std::collections::HashMap;

use super::Clock;
use crate::code::{Order, Scope};

/// A clock for each scope. The block's includes the device's.
#[derive(Clone, Default)]
struct Scoped {
    block: Clock,
    device: Clock,
}

/// What a thread's fences and strong reads leave for its later operations.
#[derive(Clone, Default)]
pub(crate) struct Fences {
    /// The thread's past at its last releasing fences, which any later strong write publishes.
    released: Scoped,
    /// What its strong reads have seen, which its next acquiring fence takes in.
    observed: Scoped,
}

impl Fences {
    pub fn acquire(&self, scope: Scope, clock: &mut Clock) {
        clock.join(&self.observed.block);
        if scope == Scope::Device {
            clock.join(&self.observed.device);
        }
    }

    /// `past` is the thread's clock with its own accesses so far.
    pub fn release(&mut self, scope: Scope, past: Clock) {
        if scope == Scope::Device {
            self.released.device = past.clone();
        }
        self.released.block = past;
    }
}

/// A generic address, and for shared memory the block that owns it.
pub(crate) type Location = (u64, Option<u32>);

#[derive(Default)]
struct Published {
    to_device: Clock,
    to_blocks: HashMap<u32, Clock>,
}

/// What the value at each location carries to those who read it.
#[derive(Default)]
pub(crate) struct Releases(HashMap<Location, Published>);

impl Releases {
    /// A store ends the chain of releases that atomics continue.
    #[inline]
    pub fn overwrite(&mut self, location: Location) {
        if !self.0.is_empty() {
            self.0.remove(&location);
        }
    }

    /// A strong write by a thread of `block`. `past` is given if the write itself releases.
    pub fn write(
        &mut self,
        location: Location,
        block: u32,
        scope: Scope,
        fences: &Fences,
        past: Option<Clock>,
    ) {
        let released =
            past.map_or_else(|| fences.released.clone(), |past| Scoped { block: past.clone(), device: past });
        if released.block.is_empty() {
            return;
        }
        let published = self.0.entry(location).or_default();
        published.to_blocks.entry(block).or_default().join(&released.block);
        if scope == Scope::Device {
            published.to_device.join(&released.device);
        }
    }

    /// A strong read by a thread of `block`.
    pub fn read(&self, location: Location, block: u32, order: Order, fences: &mut Fences, clock: &mut Clock) {
        let Some(published) = self.0.get(&location) else { return };
        let from_device = (order.scope == Some(Scope::Device)).then_some(&published.to_device);
        let Scoped { block: in_block, device: in_device } = &mut fences.observed;
        for (seen, until_fence) in [(published.to_blocks.get(&block), in_block), (from_device, in_device)] {
            if let Some(seen) = seen {
                if order.acquire { &mut *clock } else { until_fence }.join(seen);
            }
        }
    }
}
