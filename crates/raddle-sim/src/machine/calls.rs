//! Calls, direct, indirect and recursive.

use std::ops::Range;

use super::Outcome;
use super::turn::Turn;
use super::warp::Path;
use crate::Hazard;
use crate::code::{Call, Op, Window};
use crate::memory::{GRANULE, Storage};
use crate::registers::{Register, each_lane, first_lane};

/// For a thread's frames and saved registers together.
const MOST_STACK_BYTES: usize = 128 << 10;
const MOST_CALLS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Frame {
    call_pc: usize,
    function: usize,
    start: usize,
}

/// One thread's local memory.
pub(super) struct Stack {
    pub storage: Storage,
    /// The registers of functions that were entered again before they returned.
    saved: Vec<u32>,
}

impl Stack {
    pub fn new(bytes: usize) -> Self {
        Self { storage: Storage::unwritten(bytes), saved: Vec::new() }
    }

    /// Copies parameters from one frame to another.
    fn pass(&mut self, (from, sources): (usize, &[Range<usize>]), (to, targets): (usize, &[Range<usize>])) {
        for (source, target) in sources.iter().zip(targets) {
            self.storage.bytes.copy_within(from + source.start..from + source.end, to + target.start);
            self.storage.mark(to + target.start..to + target.end, true);
        }
    }
}

impl Turn<'_, '_> {
    /// The local addresses of the function that a path is in.
    pub(super) fn frame(&self, path: &Path) -> Range<usize> {
        let (function, start) = path.frames.last().map_or((0, 0), |frame| (frame.function, frame.start));
        start..start + self.card.kernel.functions[function].frame_bytes
    }

    pub(super) fn call(&mut self, call: &Call, path: Path) -> Outcome {
        let caller = self.frame(&path);
        let mut remaining = path.lanes;
        while remaining != 0 {
            let first = first_lane(remaining);
            let address = self.warp.registers.get(call.target, first);
            let same =
                each_lane(remaining).filter(|&lane| self.warp.registers.get(call.target, lane) == address);
            let lanes = same.fold(0, |lanes, lane| lanes | 1 << lane);
            remaining &= !lanes;

            let index = address.wrapping_sub(Window::Functions.start()) as usize;
            let alike = |a: &[Range<usize>], b: &[Range<usize>]| {
                a.iter().map(Range::len).eq(b.iter().map(Range::len))
            };
            let function = self.card.kernel.functions.get(index).filter(|function| {
                index > 0
                    && alike(&function.parameters, &call.arguments)
                    && alike(&function.results, &call.results)
            });
            let Some(function) = function else {
                return Err(self.stop(
                    Hazard::Trap,
                    first,
                    format!("calls {address:#x}, which is no function of this type"),
                ));
            };
            let start = caller.end.next_multiple_of(GRANULE);
            let end = start + function.frame_bytes;
            if path.frames.len() == MOST_CALLS
                || end + 4 * self.warp.stacks[first].saved.len() > MOST_STACK_BYTES
            {
                let detail =
                    format!("overflows its stack of {MOST_CALLS} calls and {} KiB", MOST_STACK_BYTES >> 10);
                return Err(self.stop(Hazard::OutOfBounds, first, detail));
            }

            let reenters = path.frames.iter().any(|frame| frame.function == index);
            for lane in each_lane(lanes) {
                let stack = &mut self.warp.stacks[lane];
                stack.storage.grow(end);
                stack.storage.mark(start..end, false);
                stack.pass((caller.start, &call.arguments), (start, &function.parameters));
                if reenters {
                    stack.saved.extend(function.rows.iter().map(|&row| self.warp.registers.row(row)[lane]));
                }
            }
            self.warp.registers.broadcast(Register::FRAME, start as u64, lanes);
            let mut callee = Path { pc: function.start, lanes, ..path.clone() };
            callee.frames.push(Frame { call_pc: path.pc, function: index, start });
            self.warp.add(callee);
        }
        Ok(())
    }

    pub(super) fn return_from_call(&mut self, mut path: Path) {
        let frame = path.frames.pop().expect("the path is in a call");
        let kernel = self.card.kernel;
        let Op::Call(call) = &kernel.instructions[frame.call_pc].op else {
            unreachable!("only calls make frames")
        };
        let (function, caller) = (&kernel.functions[frame.function], self.frame(&path));
        let reentered = path.frames.iter().any(|outer| outer.function == frame.function);
        for lane in each_lane(path.lanes) {
            let stack = &mut self.warp.stacks[lane];
            stack.pass((frame.start, &function.results), (caller.start, &call.results));
            if reentered {
                let saved = stack.saved.drain(stack.saved.len() - function.rows.len()..);
                function
                    .rows
                    .iter()
                    .zip(saved)
                    .for_each(|(&row, value)| self.warp.registers.row_mut(row)[lane] = value);
            }
        }
        self.warp.registers.broadcast(Register::FRAME, caller.start as u64, path.lanes);
        self.warp.add(Path { pc: frame.call_pc + 1, ..path });
    }
}
