//! Timed steps in Chrome's trace event format, which Perfetto opens.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use raddle_core::{Replacement, Span, TaskSpan};
use serde_json::{Value, json};

use super::account::label;

/// The file of a trace. It is made before the benchmark, so that a bad path costs no time.
pub struct Trace {
    path: PathBuf,
    draft: Replacement,
}

/// The events of one process, as the format calls a group of tracks.
struct Process {
    id: usize,
    events: Vec<Value>,
    /// When each track of launches is free. Slices of one track may nest, but not overlap.
    free_at: Vec<u64>,
}

/// Tracks of blocks come after those of launches.
const FIRST_BLOCK_TRACK: usize = 1000;

/// Whole nanoseconds, so that slices which touch do not overlap by a rounding.
fn nanoseconds(microseconds: f64) -> u64 {
    (microseconds * 1e3).round() as u64
}

impl Process {
    fn name(&mut self, kind: &str, track: usize, name: &str) {
        self.events
            .push(json!({"ph": "M", "name": kind, "pid": self.id, "tid": track, "args": {"name": name}}));
    }

    fn slice(&mut self, track: usize, name: &str, [start, end]: [u64; 2], args: Value) {
        if start < end {
            let (ts, dur) = (start as f64 / 1e3, (end - start) as f64 / 1e3);
            self.events.push(json!({"ph": "X", "name": name, "pid": self.id, "tid": track, "ts": ts, "dur": dur, "args": args}));
        }
    }

    fn add(&mut self, span: &Span, origin: f64) {
        let at = |time: f64| nanoseconds(origin + time);
        let place =
            self.free_at.iter().position(|&free| free <= at(span.started)).unwrap_or(self.free_at.len());
        if place == self.free_at.len() {
            self.free_at.push(0);
            self.name("thread_name", 1 + place, "calls");
        }
        self.free_at[place] = at(span.ended);
        let name = if span.config.is_some() {
            format!("{}: {}", span.kernel, label(&span.call))
        } else {
            label(&span.call)
        };
        let args = json!({"call": span.index, "config": span.config.as_ref().map(ToString::to_string)});
        self.slice(1 + place, "waiting", [span.started, span.resumed].map(at), json!({"for": name}));
        self.slice(1 + place, &name, [span.resumed, span.ended].map(at), args);
        for &TaskSpan { block, started, resumed, loaded, ended } in &span.tasks {
            for (phase, times) in
                [("waiting", [started, resumed]), ("loading", [resumed, loaded]), (&*name, [loaded, ended])]
            {
                self.slice(FIRST_BLOCK_TRACK + block, phase, times.map(at), json!({"call": span.index}));
            }
        }
    }
}

impl Trace {
    pub fn create(path: &Path) -> Result<Self> {
        let draft =
            Replacement::new(path).map_err(|cause| anyhow!("cannot write {}: {cause}", path.display()))?;
        Ok(Self { path: path.into(), draft })
    }

    /// Each process has a name and its steps, which are laid end to end.
    pub fn write(self, processes: &[(&str, &[Vec<Span>])]) -> Result<()> {
        let (mut events, mut origin) = (Vec::new(), 0.0);
        for (&(name, steps), id) in processes.iter().zip(1..) {
            let mut process = Process { id, events: Vec::new(), free_at: Vec::new() };
            process.name("process_name", 0, name);
            for spans in steps {
                spans.iter().for_each(|span| process.add(span, origin));
                origin += spans.iter().map(|span| span.ended).fold(0.0, f64::max);
            }
            let blocks = steps.iter().flatten().flat_map(|span| &span.tasks).map(|task| task.block + 1).max();
            for block in 0..blocks.unwrap_or(0) {
                process.name("thread_name", FIRST_BLOCK_TRACK + block, &format!("block {block}"));
            }
            events.append(&mut process.events);
        }
        let mut file = BufWriter::new(self.draft.file());
        serde_json::to_writer(&mut file, &json!({"displayTimeUnit": "ns", "traceEvents": events}))?;
        file.flush()?;
        drop(file);
        self.draft.finish().map_err(|cause| anyhow!("cannot write {}: {cause}", self.path.display()))
    }
}
