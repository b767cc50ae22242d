//! The one file format of tables and filters, which docs/tables.md describes.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use raddle_core::{DType, Device, Error, Replacement, Result, Spec, Tensor, invalid, require};
use serde::{Deserialize, Serialize};

use super::kmers::Scheme;

const MAGIC: &[u8; 8] = b"RDLTABLE";
const VERSION: u32 = 1;
/// The magic, the version and the length of the description.
const PREFIX_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 4;

/// What a file holds. Tables are stored as their items, and filters as their bits.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(tag = "kind")]
pub enum Kind {
    HashMap { capacity: usize },
    HashSet { capacity: usize },
    Counter { capacity: usize },
    MultiMap { capacity: usize },
    CuckooFilter { capacity: usize, len: usize },
    BloomFilter { capacity: usize },
    KmerFilter { capacity: usize, scheme: Scheme },
}

#[derive(Deserialize, Serialize)]
struct Description {
    #[serde(flatten)]
    kind: Kind,
    /// The type and the length of each array that follows.
    arrays: Vec<(DType, usize)>,
}

pub fn save(path: &Path, kind: Kind, arrays: &[Tensor]) -> Result<()> {
    const PIECE_BYTES: usize = 16 << 20;
    let failed = |cause: io::Error| Error::File { action: "write", path: path.into(), cause };
    let lengths = arrays.iter().map(|array| (array.spec().dtype(), array.spec().elements())).collect();
    let description =
        serde_json::to_vec(&Description { kind, arrays: lengths }).map_err(|cause| failed(cause.into()))?;
    let replacement = Replacement::new(path).map_err(failed)?;

    let mut checksum = crc32fast::Hasher::new();
    let mut write = |bytes: &[u8]| {
        checksum.update(bytes);
        replacement.file().write_all(bytes).map_err(failed)
    };
    write(
        &[&MAGIC[..], &VERSION.to_le_bytes(), &(description.len() as u32).to_le_bytes(), &description]
            .concat(),
    )?;
    for array in arrays {
        for start in (0..array.spec().bytes()).step_by(PIECE_BYTES) {
            let piece = Spec::new(DType::U8, [PIECE_BYTES.min(array.spec().bytes() - start)]);
            write(&array.view(start, piece)?.to_vec()?)?;
        }
    }
    let checksum = checksum.finalize().to_le_bytes();
    replacement.file().write_all(&checksum).and_then(|()| replacement.finish()).map_err(failed)
}

/// What the file describes, and where its arrays start, once it is known to be whole.
fn verified(bytes: &[u8], name: &impl std::fmt::Display) -> Result<(Description, usize)> {
    let is_ours = MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]);
    require!(is_ours, "{name} is not a table or a filter that Raddle saved, or its start is damaged");
    let damaged = || invalid!("{name} is truncated or damaged: its checksum does not match");
    let (body, checksum) = bytes
        .split_last_chunk::<CHECKSUM_BYTES>()
        .filter(|(body, _)| body.len() >= PREFIX_BYTES)
        .ok_or_else(damaged)?;
    if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
        return Err(damaged());
    }
    let [version, length] = [8, 12].map(|at| u32::from_le(bytemuck::pod_read_unaligned(&body[at..at + 4])));
    require!(
        version == VERSION,
        "{name} has format version {version}, and this Raddle reads {VERSION}; upgrade it"
    );
    let text = body[PREFIX_BYTES..].get(..length as usize).unwrap_or_default();
    let description: Description =
        serde_json::from_slice(text).map_err(|cause| invalid!("{name} is damaged: {cause}"))?;
    let start = PREFIX_BYTES + text.len();
    let end = description
        .arrays
        .iter()
        .fold(start, |end, &(dtype, length)| end.saturating_add(Spec::new(dtype, [length]).bytes()));
    require!(end == body.len(), "{name} is damaged: it does not have the arrays that it describes");
    Ok((description, start))
}

/// `build` gets the arrays on `device`, and gives nothing if they are not those of a `wanted`.
pub fn load<T, const N: usize>(
    path: &Path,
    wanted: &str,
    device: &Device,
    build: impl FnOnce(Kind, [Tensor; N]) -> Option<Result<T>>,
) -> Result<T> {
    let (name, failed) =
        (path.display(), |cause: io::Error| Error::File { action: "read", path: path.into(), cause });
    if path.is_dir() {
        return Err(failed(io::ErrorKind::IsADirectory.into()));
    }
    let mapped = Tensor::map_file(&File::open(path).map_err(failed)?)
        .map_err(|cause| invalid!("cannot read {name}: {cause}"))?;
    let (Description { kind, arrays }, mut start) =
        verified(mapped.mapped_bytes().unwrap_or_default(), &name)?;
    let held = serde_json::json!(kind)["kind"].take();
    require!(held == wanted, "{name} holds a {}, not a {wanted}", held.as_str().unwrap_or_default());

    let copied = |&(dtype, length): &(DType, usize)| {
        let bytes = Spec::new(DType::U8, [length * dtype.size()]);
        let array = device.zeros(bytes.clone())?;
        array.copy_from(&mapped.view(start, bytes)?)?;
        start += array.spec().bytes();
        array.view(0, Spec::new(dtype, [length]))
    };
    let arrays = arrays.iter().map(copied).collect::<Result<Vec<_>>>()?;
    match arrays.try_into().ok().and_then(|arrays| build(kind, arrays)) {
        None => Err(invalid!("{name} is damaged: its arrays are not those of a {wanted}")),
        Some(Err(Error::Invalid(cause))) => Err(invalid!("{name} is damaged: {cause}")),
        Some(built) => built,
    }
}
