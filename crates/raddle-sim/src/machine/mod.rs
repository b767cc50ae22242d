//! The simulated card: resident blocks, whose warps take turns in an order drawn from the seed.

mod access;
mod barrier;
mod calls;
mod collective;
mod copies;
mod global;
mod instructions;
mod polls;
mod turn;
mod warp;

use barrier::Barriers;
use global::Global;
use turn::Turn;
use warp::{State, Warp};

use crate::code::{Op, Preset};
use crate::counters::Counters;
use crate::error::trace;
use crate::memory::Storage;
use crate::race::{Releases, Shadow, Time, WarpId};
use crate::registers::{WARP_SIZE, first_lane};
use crate::{Error, Finding, Hazard, Kernel, Launch, LineTraffic, Result, Settings};

/// The fewest threads that a multiprocessor of any supported card holds.
const SM_THREADS: usize = 1536;

/// A finding, before it is put in the user's terms.
struct Stop {
    hazard: Hazard,
    warp: WarpId,
    lane: usize,
    pc: usize,
    buffer: Option<String>,
    detail: String,
}

type Outcome<T = ()> = std::result::Result<T, Box<Stop>>;

/// What all blocks share.
struct Card<'a> {
    launch: &'a Launch<'a>,
    kernel: &'a Kernel,
    settings: &'a Settings,
    global: Global<'a>,
    parameters: Storage,
    releases: Releases,
    counters: Option<Counters>,
    random: fastrand::Rng,
    now: Time,
    executed: u64,
    /// The number of writes that changed memory which other threads can see.
    changes: u64,
}

/// What a block's warps share.
struct Block {
    shared: Vec<(Storage, Shadow)>,
    barriers: Barriers,
    /// The time of the last barrier of the whole block.
    synchronized: Time,
}

struct Resident {
    block: Block,
    warps: Vec<Warp>,
    sm: usize,
}

pub(crate) fn run(launch: &Launch<'_>, settings: &Settings) -> Result<Vec<LineTraffic>> {
    let kernel = launch.kernel;
    let mut parameters = Storage::unwritten(kernel.parameters.last().map_or(0, |last| last.end));
    for (range, bytes) in kernel.parameters.iter().zip(launch.parameters) {
        parameters.bytes[range.clone()].copy_from_slice(bytes);
    }
    let mut card = Card {
        launch,
        kernel,
        settings,
        global: Global::lock(launch),
        parameters,
        releases: Releases::default(),
        counters: settings.counters.then(|| Counters::new(kernel)),
        random: fastrand::Rng::with_seed(settings.seed),
        now: 0,
        executed: 0,
        changes: 0,
    };
    card.schedule().map_err(|stop| Error::Found(Box::new(card.finding(*stop))))?;
    Ok(card.counters.map_or_else(Vec::new, |counters| counters.by_line(kernel)))
}

impl Card<'_> {
    /// A time after every access so far, and not after any that follows.
    fn tick(&mut self) -> Time {
        self.now += 1;
        self.now
    }

    fn schedule(&mut self) -> Outcome {
        let Launch { threads, .. } = *self.launch;
        // How many blocks fit depends on registers, which only the assembler knows. Launch bounds are a promise.
        let fitting =
            (self.settings.shared_bytes / self.launch.block_shared_bytes().max(1)).min(SM_THREADS / threads);
        let room = self.settings.sm_count.saturating_mul(self.kernel.blocks_per_sm.min(fitting));
        let mut unstarted = 0..self.launch.blocks() as u32;
        let first = unstarted.by_ref().take(room).enumerate();
        let mut residents =
            Vec::from_iter(first.map(|(slot, index)| self.start(index, slot % self.settings.sm_count)));
        let mut last_end = 0;

        while !residents.is_empty() {
            let Some((slot, index)) = self.pick(&residents) else {
                return Err(self.stuck(&residents, unstarted.len()));
            };
            let Resident { block, warps, sm } = &mut residents[slot];
            Turn::take(self, block, &mut warps[index])?;
            block.release_barriers(self, warps)?;
            if !warps[index].paths.is_empty() {
                if self.executed - last_end > self.settings.budget || self.now > Time::MAX / 2 {
                    let detail = format!(
                        "still runs after {} instructions in which no block ended",
                        self.executed - last_end
                    );
                    let path = warps[index].paths.iter().min_by_key(|path| path.state != State::Running);
                    return Err(warps[index].stop(
                        path.expect("the warp has not ended"),
                        Hazard::EndlessLoop,
                        detail,
                    ));
                }
            } else if warps.iter().all(|warp| warp.paths.is_empty()) {
                last_end = self.executed;
                match unstarted.next() {
                    Some(next) => residents[slot] = self.start(next, *sm),
                    None => drop(residents.swap_remove(slot)),
                }
            }
        }
        Ok(())
    }

    /// A warp that can run, unless all that can only spin.
    fn pick(&mut self, residents: &[Resident]) -> Option<(usize, usize)> {
        let warps = residents[0].warps.len();
        let count = residents.len() * warps;
        let first = self.random.u32(..count as u32) as usize;
        let places = (first..count).chain(0..first).map(|place| (place / warps, place % warps));
        let mut running = places.filter(|&(slot, index)| residents[slot].warps[index].can_run());
        let chosen = running.clone().next()?;
        running
            .any(|(slot, index)| !residents[slot].warps[index].polls.is_spinning(self.changes))
            .then_some(chosen)
    }

    /// Why nothing can make progress.
    fn stuck(&self, residents: &[Resident], unstarted: usize) -> Box<Stop> {
        let warps = residents.iter().flat_map(|resident| &resident.warps);
        let paths = warps.flat_map(|warp| warp.paths.iter().map(move |path| (warp, path)));
        let (warp, path) = paths.min_by_key(|(_, path)| path.state).expect("a resident block has a thread");
        let (hazard, detail) = match (path.state, &self.kernel.instructions[path.pc].op) {
            (State::Running, _) => {
                let detail = format!(
                    "polls memory that no running thread writes; blocks with no room to start: {unstarted}"
                );
                let mut stop = warp.stop(path, Hazard::Deadlock, detail);
                stop.pc = warp.polls.pc;
                return stop;
            }
            (State::AwaitsBlock, _) => (Hazard::Deadlock, "waits at a barrier that too few threads reach"),
            (_, Op::Collective(_)) => (Hazard::Deadlock, "waits for lanes of its mask that wait elsewhere"),
            _ => (
                Hazard::DivergentBarrier,
                "needs its whole warp here, but other lanes have exited or wait elsewhere",
            ),
        };
        warp.stop(path, hazard, detail.into())
    }

    fn start(&self, index: u32, sm: usize) -> Resident {
        let Launch { threads, grid, shared_bytes, .. } = *self.launch;
        let position = self.position(index);
        let warp = |rank: usize| {
            let id = WarpId::new(index, rank);
            let mut warp = Warp::new(id, (threads - rank * WARP_SIZE).min(WARP_SIZE), self.kernel);
            for &(row, preset) in &self.kernel.presets {
                *warp.registers.row_mut(row) = match preset {
                    Preset::Constant(value) => [value; WARP_SIZE],
                    Preset::Thread => std::array::from_fn(|lane| id.thread(lane)),
                    Preset::Threads => [threads as u32; WARP_SIZE],
                    Preset::Block(axis) => [position[axis]; WARP_SIZE],
                    Preset::Blocks(axis) => [grid[axis] as u32; WARP_SIZE],
                    Preset::Lane => std::array::from_fn(|lane| lane as u32),
                    Preset::Warp => [rank as u32; WARP_SIZE],
                    Preset::Sm => [sm as u32; WARP_SIZE],
                    Preset::Sms => [self.settings.sm_count as u32; WARP_SIZE],
                    Preset::DynamicSharedBytes => [shared_bytes as u32; WARP_SIZE],
                    Preset::LaneMask([below, own, above]) => std::array::from_fn(|lane| {
                        (u32::from(below) * ((1 << lane) - 1))
                            | u32::from(own) << lane
                            | (u32::from(above) * (!1 << lane))
                    }),
                };
            }
            warp
        };
        let sizes = self.kernel.shared.iter().map(|variable| variable.bytes.unwrap_or(shared_bytes));
        let shared = sizes.map(|bytes| (Storage::unwritten(bytes), Shadow::default())).collect();
        let block = Block { shared, barriers: Barriers::default(), synchronized: 0 };
        Resident { block, warps: (0..threads.div_ceil(WARP_SIZE)).map(warp).collect(), sm }
    }

    fn position(&self, block: u32) -> [u32; 3] {
        let [width, height, _] = self.launch.grid.map(|size| size as u32);
        [block % width, block / width % height, block / width / height]
    }

    /// Names another thread and what it executed.
    fn describe(&self, warp: WarpId, lanes: u32, pc: usize) -> String {
        let (thread, block) = (warp.thread(first_lane(lanes)), self.position(warp.block()));
        format!("thread {thread} of block {block:?} at {}", trace(&self.kernel.source(pc)))
    }

    fn finding(&self, Stop { hazard, warp, lane, pc, buffer, detail }: Stop) -> Finding {
        Finding {
            hazard,
            kernel: self.kernel.name.clone(),
            block: self.position(warp.block()),
            thread: warp.thread(lane),
            buffer,
            source: self.kernel.source(pc),
            detail,
            seed: self.settings.seed,
        }
    }
}
