//! The global memory that a launch can reach.

use std::sync::MutexGuard;

use crate::code::Window;
use crate::memory::Storage;
use crate::race::Shadow;
use crate::{Buffer, Launch};

pub(super) struct Region<'a> {
    pub buffer: &'a Buffer,
    /// An index into [`Global::allocations`].
    pub allocation: usize,
    /// Stays empty for a buffer that is only read, where nothing can race.
    pub shadow: Shadow,
}

pub(super) struct Global<'a> {
    pub allocations: Vec<MutexGuard<'a, Storage>>,
    /// The launch's buffers, then the kernel's variables.
    pub regions: Vec<Region<'a>>,
    buffers: usize,
}

impl<'a> Global<'a> {
    /// Takes each allocation's lock once, and in a fixed order, so that launches on several threads cannot jam.
    pub fn lock(launch: &Launch<'a>) -> Self {
        let buffers = launch.buffers.iter().chain(&launch.kernel.variables);
        let mut memories = Vec::from_iter(buffers.clone().map(|buffer| &buffer.memory));
        memories.sort_by_key(|memory| memory.identity());
        memories.dedup_by_key(|memory| memory.identity());
        let regions = buffers.map(|buffer| Region {
            buffer,
            allocation: memories.partition_point(|memory| memory.identity() < buffer.memory.identity()),
            shadow: Shadow::default(),
        });
        let regions = regions.collect();
        Self {
            allocations: memories.iter().map(|memory| memory.lock()).collect(),
            regions,
            buffers: launch.buffers.len(),
        }
    }

    /// The index of the region in a window.
    #[inline]
    pub fn find(&self, window: Window) -> Option<usize> {
        match window {
            Window::Buffer(index) => (index < self.buffers).then_some(index),
            Window::Variable(index) => Some(self.buffers + index).filter(|&index| index < self.regions.len()),
            _ => None,
        }
    }
}
