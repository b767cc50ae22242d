//! Global sectors and shared-memory bank conflicts.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use crate::registers::WARP_SIZE;
use crate::{Kernel, SourceLine};

const SECTOR_BYTES: u64 = 32;
const BANKS: usize = 32;
const BANK_BYTES: usize = 4;

/// What some instructions asked of memory. A request is one instruction of one warp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Requests to global memory.
    pub global_requests: u64,
    /// The 32-byte sectors that they touched, each once a request.
    pub sectors: u64,
    /// Requests to shared memory.
    pub shared_requests: u64,
    /// The extra passes that they took because lanes asked one bank for different words.
    pub bank_conflicts: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.global_requests += other.global_requests;
        self.sectors += other.sectors;
        self.shared_requests += other.shared_requests;
        self.bank_conflicts += other.bank_conflicts;
    }
}

/// The traffic of one source line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineTraffic {
    /// The innermost line in the kernel's own file.
    pub line: SourceLine,
    /// The line that holds the access, if that is in a header.
    pub through: Option<SourceLine>,
    /// The sums over its instructions.
    pub traffic: Traffic,
}

/// Counts by instruction, from the addresses of one request at a time.
pub(crate) struct Counters {
    by_instruction: Vec<Traffic>,
    sectors: Vec<u64>,
    /// The pass that serves a lane, and the word at which its access starts.
    words: Vec<(usize, usize)>,
}

impl Counters {
    pub fn new(kernel: &Kernel) -> Self {
        let by_instruction = vec![Traffic::default(); kernel.instructions.len()];
        Self { by_instruction, sectors: Vec::new(), words: Vec::new() }
    }

    pub fn touch_global(&mut self, address: u64) {
        self.sectors.push(address / SECTOR_BYTES);
    }

    /// One pass moves 128 bytes, so wide accesses are served half or a quarter of a warp at a time.
    pub fn touch_shared(&mut self, lane: usize, address: usize, size: usize) {
        let lanes_in_pass = WARP_SIZE / size.div_ceil(BANK_BYTES);
        self.words.push((lane / lanes_in_pass, address / BANK_BYTES));
    }

    /// Ends the request.
    pub fn charge(&mut self, pc: usize) {
        let traffic = &mut self.by_instruction[pc];
        self.sectors.sort_unstable();
        self.sectors.dedup();
        traffic.global_requests += u64::from(!self.sectors.is_empty());
        traffic.sectors += self.sectors.len() as u64;

        self.words.sort_unstable();
        self.words.dedup();
        traffic.shared_requests += u64::from(!self.words.is_empty());
        for pass in self.words.chunk_by(|a, b| a.0 == b.0) {
            let mut depths = [0; BANKS];
            pass.iter().for_each(|(_, word)| depths[word % BANKS] += 1);
            traffic.bank_conflicts += depths.into_iter().fold(1, u64::max) - 1;
        }
        self.sectors.clear();
        self.words.clear();
    }

    pub fn by_line(&self, kernel: &Kernel) -> Vec<LineTraffic> {
        let mut lines = BTreeMap::<_, Traffic>::new();
        for (pc, &traffic) in
            self.by_instruction.iter().enumerate().filter(|(_, t)| **t != Traffic::default())
        {
            let source = kernel.source(pc);
            let own_file = &source[source.len() - 1].file;
            let own = source.iter().position(|line| line.file == *own_file).unwrap_or_default();
            *lines.entry((source[own].clone(), (own > 0).then(|| source[0].clone()))).or_default() += traffic;
        }
        lines.into_iter().map(|((line, through), traffic)| LineTraffic { line, through, traffic }).collect()
    }
}
