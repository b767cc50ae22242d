//! A kernel after decoding: all that the machine needs, with no text left to look at.

use std::collections::HashMap;
use std::ops::Range;

use crate::ptx::{self, Place};
use crate::registers::{Condition, Lanes, Register, Registers};
use crate::types::Type;
use crate::{Buffer, Result, SourceLine, decode};

/// One entry point of a PTX module, with the functions that it calls and the variables that it names.
///
/// Its `__device__` variables keep their values from one launch to the next.
#[derive(Default)]
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) instructions: Vec<Instruction>,
    /// The entry point comes first.
    pub(crate) functions: Vec<Function>,
    pub(crate) parameters: Vec<Range<usize>>,
    pub(crate) most_threads: usize,
    pub(crate) blocks_per_sm: usize,
    pub(crate) rows: usize,
    /// The rows that are filled before a warp starts.
    pub(crate) presets: Vec<(u16, Preset)>,
    pub(crate) shared: Vec<SharedVariable>,
    pub(crate) variables: Vec<Buffer>,
    pub(crate) places: Vec<Place>,
    pub(crate) files: HashMap<u32, String>,
}

impl Kernel {
    /// Parses `ptx` and decodes the kernel `entry`. An instruction that the simulator does not know is an
    /// error here, even if it would never run.
    pub fn parse(ptx: &str, entry: &str) -> Result<Self> {
        decode::kernel(&ptx::parse(ptx)?, entry)
    }

    /// An instruction's line, then the calls that it was inlined into. Never empty.
    pub(crate) fn source(&self, pc: usize) -> Vec<SourceLine> {
        let instruction = &self.instructions[pc];
        let places = std::iter::successors(instruction.place, |&place| self.places[place].inlined_at);
        let mut lines = Vec::from_iter(places.filter_map(|place| {
            let Place { file, line, .. } = self.places[place];
            Some(SourceLine { file: self.files.get(&file)?.clone(), line })
        }));
        if lines.is_empty() {
            lines.push(SourceLine { file: "PTX".into(), line: instruction.ptx_line });
        }
        lines
    }
}

/// What a generic address points into. Each window is 2^40 bytes wide, and its contents start in the middle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Window {
    Null,
    Shared,
    Local,
    Parameters,
    Functions,
    Variable(usize),
    Buffer(usize),
}

impl Window {
    pub const MOST_VARIABLES: usize = 4000;
    const FIRST_VARIABLE: usize = 5;
    const FIRST_BUFFER: usize = Self::FIRST_VARIABLE + Self::MOST_VARIABLES;
    /// Shared variables are spread over the 32-bit addresses in the same way, this far from each edge.
    pub const SHARED_REACH: usize = 1 << 19;

    #[inline]
    pub fn start(self) -> u64 {
        let index = match self {
            Self::Null => return 0,
            Self::Shared => 1,
            Self::Local => 2,
            Self::Parameters => 3,
            Self::Functions => 4,
            Self::Variable(index) => Self::FIRST_VARIABLE + index,
            Self::Buffer(index) => Self::FIRST_BUFFER + index,
        };
        (index as u64) << 40 | 1 << 39
    }

    #[inline]
    pub fn of(address: u64) -> Self {
        match (address >> 40) as usize {
            0 => Self::Null,
            1 => Self::Shared,
            2 => Self::Local,
            3 => Self::Parameters,
            4 => Self::Functions,
            index @ ..Self::FIRST_BUFFER => Self::Variable(index - Self::FIRST_VARIABLE),
            index => Self::Buffer(index - Self::FIRST_BUFFER),
        }
    }

    /// The shared address of the variable with this index.
    #[inline]
    pub fn shared_start(index: usize) -> usize {
        (2 * index + 1) * Self::SHARED_REACH
    }
}

pub(crate) struct SharedVariable {
    pub name: String,
    /// None for dynamic shared memory.
    pub bytes: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Preset {
    Constant(u32),
    Thread,
    Threads,
    Block(usize),
    Blocks(usize),
    Lane,
    Warp,
    Sm,
    Sms,
    DynamicSharedBytes,
    /// The mask of the lanes that are below, equal to and above this one.
    LaneMask([bool; 3]),
}

#[derive(Default)]
pub(crate) struct Function {
    pub start: usize,
    /// Its local variables and parameters, and those of the calls that it makes.
    pub frame_bytes: usize,
    pub parameters: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
    /// Its registers, which a recursive call must save.
    pub rows: Vec<u16>,
}

pub(crate) struct Instruction {
    pub op: Op,
    pub guard: Option<Condition>,
    pub place: Option<usize>,
    pub ptx_line: u32,
}

pub(crate) type Compute = Box<dyn Fn(&mut Registers, Lanes) + Send + Sync>;

pub(crate) enum Op {
    /// Anything that only reads and writes a lane's own registers.
    Compute(Compute),
    /// `mma`, which needs the whole warp.
    Multiply(Compute),
    Memory(Box<Access>),
    CommitCopies,
    /// Waits until at most so many groups are in flight, or for every copy.
    WaitForCopies(Option<u32>),
    Fence(Order),
    WaitForPreviousKernel,
    ActiveLanes(Register),
    Clock(Register),
    /// Changes nothing that the simulator models.
    Hint,
    Branch(usize),
    BranchTable(Register, Vec<usize>),
    Call(Box<Call>),
    Return,
    Exit,
    Trap,
    Barrier(Barrier),
    Collective(Box<Collective>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Local,
    /// The kernel's parameters.
    Parameters,
    /// The parameters of a call. They lie in local memory, and their padding is copied with them.
    Arguments,
}

#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
}

/// The threads with which an operation can synchronize. One card is the whole system, and a cluster one block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Block,
    Device,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Order {
    /// None for a plain access, which races with every other.
    pub scope: Option<Scope>,
    pub acquire: bool,
    pub release: bool,
}

pub(crate) struct Access {
    pub kind: AccessKind,
    pub address: Address,
    /// The bytes of each lane.
    pub size: usize,
    pub order: Order,
    pub non_coherent: bool,
    /// Which bytes of a load matter. The compiler widens loads over padding.
    pub used_bytes: u16,
}

/// An atomic's new value, from the old one, its operands, and whether the memory is global.
pub(crate) type Update = Box<dyn Fn(u64, [u64; 2], bool) -> u64 + Send + Sync>;

pub(crate) enum AccessKind {
    Load(Type, Vec<Register>),
    Store(Type, Vec<Register>),
    Atomic { old: Register, operands: [Register; 2], update: Update },
    LoadMatrices { matrices: Vec<Register>, transposed: bool },
    Copy { source: Address, extent: CopyExtent },
}

/// How much of an asynchronous copy is read. The rest is zeros.
#[derive(Clone, Copy)]
pub(crate) enum CopyExtent {
    Bytes(Register),
    NothingIf(Condition),
}

pub(crate) struct Call {
    /// Holds the function's address.
    pub target: Register,
    /// Places in the caller's frame.
    pub arguments: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
}

pub(crate) struct Barrier {
    pub id: Register,
    /// None for the whole block.
    pub threads: Option<Register>,
    /// Whether all its threads must execute this very instruction.
    pub aligned: bool,
    pub waits: bool,
    pub reduction: Option<(Vote, Condition, Register)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Vote {
    All,
    Any,
    Uniform,
    Ballot,
    Count,
}

/// An instruction at which the lanes of a mask meet.
pub(crate) struct Collective {
    pub kind: CollectiveKind,
    pub members: Register,
    pub operands: [Register; 3],
    /// Whether the first operand is a negated predicate.
    pub negated: bool,
    pub results: [Register; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CollectiveKind {
    Sync,
    Shuffle(Shuffle),
    Vote(Vote),
    Match { all: bool, of: Type },
    Reduce(Combine, Type),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

/// The integer operations that atomics and warp reductions share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Combine {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

impl Combine {
    pub const NAMES: [(&str, Self); 6] = [
        ("add", Self::Add),
        ("min", Self::Min),
        ("max", Self::Max),
        ("and", Self::And),
        ("or", Self::Or),
        ("xor", Self::Xor),
    ];

    pub fn apply(self, ty: Type, a: u64, b: u64) -> u64 {
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Min => ty.value(a).min(ty.value(b)) as u64,
            Self::Max => ty.value(a).max(ty.value(b)) as u64,
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        }
    }
}
