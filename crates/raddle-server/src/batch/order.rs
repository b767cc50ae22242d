//! Sorts lines by their tokens, which stay on disk.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::input::Place;

/// The bytes of each prompt that are in memory at a time.
const WINDOW: usize = 128;

struct Entry {
    place: Place,
    /// The part of its tokens that has not been compared yet.
    rest: Range<u64>,
    window: [u8; WINDOW],
}

pub(super) struct PrefixSorter {
    /// It has no name, so it goes away however the process ends.
    tokens: BufWriter<File>,
    entries: Vec<Entry>,
}

impl PrefixSorter {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self { tokens: BufWriter::new(tempfile::tempfile_in(folder)?), entries: Vec::new() })
    }

    pub fn push(&mut self, place: Place, prompt: &[u32]) -> io::Result<()> {
        let start = self.entries.last().map_or(0, |entry| entry.rest.end);
        self.entries.push(Entry {
            place,
            rest: start..start + size_of_val(prompt) as u64,
            window: [0; WINDOW],
        });
        prompt.iter().try_for_each(|token| self.tokens.write_all(&token.to_be_bytes()))
    }

    /// Sorts by the first window, then each group of ties by the next, and so on. Lines with any common
    /// prefix end up as neighbours.
    pub fn sorted(self) -> io::Result<Vec<Place>> {
        let Self { tokens, mut entries } = self;
        let tokens = tokens.into_inner()?;
        let mut groups = vec![&mut entries[..]];
        while let Some(group) = groups.pop() {
            for Entry { rest, window, .. } in &mut *group {
                let length = WINDOW.min((rest.end - rest.start) as usize);
                window.fill(0);
                tokens.read_exact_at(&mut window[..length], rest.start)?;
                rest.start += length as u64;
            }
            group.sort_unstable_by(|a, b| (&a.window, a.place.number).cmp(&(&b.window, b.place.number)));
            let ties = group.chunk_by_mut(|a, b| a.window == b.window);
            groups.extend(ties.filter(|tie| tie.len() > 1 && tie.iter().any(|entry| !entry.rest.is_empty())));
        }
        Ok(entries.iter().map(|entry| entry.place).collect())
    }
}
