//! Operators that do nothing but load one part of a device. They have references, so that a ceiling cannot
//! come from a kernel that skips its work.

mod multiply;
mod read;

pub(crate) use multiply::Multiply;
use raddle_core::{Registered, Source};
pub(crate) use read::Read;

/// The probes, to be checked like any operator.
pub const PROBES: &[Registered] = &[Registered::of::<Multiply>(), Registered::of::<Read>()];

const SOURCE: Source = Source { name: "probe.cu", text: include_str!("probe.cu") };
