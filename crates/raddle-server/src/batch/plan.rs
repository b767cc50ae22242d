//! The first pass of a job: which lines are to run, and in what order.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use rayon::prelude::*;

use super::input::{Input, Line, Place, fingerprint};
use super::order::PrefixSorter;
use super::output::Output;
use super::{Order, Summary};
use crate::error::{ApiError, Result};
use crate::{Error, ServedModel};

/// About this much of the input is tokenized at a time.
const CHUNK_BYTES: usize = 2 << 20;

/// Writes the records of the bad lines, and gives the lines that are left to answer.
pub(super) fn plan(
    model: &ServedModel,
    input: &Input,
    output: &mut Output,
    order: Order,
) -> Result<(Vec<Place>, Summary), Error> {
    let threads = rayon::ThreadPoolBuilder::new().stack_size(crate::STACK_BYTES).build();
    let threads = threads.map_err(|cause| Error::Unusable(format!("cannot start threads: {cause}")))?;
    let folder = output.folder().to_owned();
    let no_scratch = |cause| Error::io(format!("use a scratch file in {}", folder.display()))(cause);
    let mut sorter = PrefixSorter::new(&folder).map_err(no_scratch)?;
    let (mut summary, mut first_uses) = (Summary::default(), HashMap::new());

    let mut lines = input.lines().peekable();
    while lines.peek().is_some() {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while bytes < CHUNK_BYTES
            && let Some((place, text)) = lines.next().transpose()?
        {
            bytes += text.len();
            chunk.push((place, text));
        }
        let parse = |(place, text): (Place, Vec<u8>)| (place, Line::parse(model, &text));
        let parsed: Vec<_> = threads.install(|| chunk.into_par_iter().map(parse).collect());
        for (place, line) in parsed {
            summary.lines += 1;
            let (custom_id, error) = match line.and_then(|line| claim_id(&mut first_uses, line, place)) {
                Ok(line) if output.has_answer(&line.identity, place.number)? => {
                    summary.resumed += 1;
                    continue;
                }
                Ok(Line { asked: Ok(asked), .. }) => {
                    // With no tokens to compare, lines keep their order.
                    let key = if order == Order::Prefix { &asked.job.prompts[0][..] } else { &[] };
                    sorter.push(place, key).map_err(no_scratch)?;
                    continue;
                }
                Ok(Line { identity, asked: Err(error) }) => (Some(identity.custom_id), error),
                Err(error) => (None, error),
            };
            output.error(place.number, custom_id.as_deref(), &error)?;
            summary.failed += 1;
        }
    }
    Ok((sorter.sorted().map_err(no_scratch)?, summary))
}

/// A `custom_id` belongs to the first line that has it.
fn claim_id(first_uses: &mut HashMap<u128, usize>, line: Line, place: Place) -> Result<Line> {
    let custom_id = &line.identity.custom_id;
    match first_uses.entry(fingerprint(custom_id)) {
        Entry::Vacant(entry) => {
            entry.insert(place.number);
            Ok(line)
        }
        Entry::Occupied(first) => {
            let fault = format!("is {custom_id:?}, as on line {}; each must be different", first.get());
            Err(ApiError::field("custom_id", fault).with_code("duplicate_custom_id"))
        }
    }
}
