//! The lines of a job.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::{ApiError, Result};
use crate::protocol::{Asked, Fields, Route, parse_json};
use crate::{Error, ServedModel, limits};

/// Where a line is in the file.
#[derive(Clone, Copy)]
pub(super) struct Place {
    /// From 1, with blank lines counted.
    pub number: usize,
    offset: u64,
    length: usize,
}

pub(super) struct Input {
    path: PathBuf,
    file: File,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unusable = |fault| Err(Error::Unusable(format!("{} {fault}", path.display())));
        let failed = || Error::io(format!("read {}", path.display()));
        if !path.metadata().map_err(failed())?.is_file() {
            return unusable("is not a plain file, and a job reads its input twice; save it to a file");
        }
        let file = File::open(path).map_err(failed())?;
        let mut start = [0; 2];
        file.read_at(&mut start, 0).map_err(failed())?;
        match start {
            [0xFF, 0xFE] | [0xFE, 0xFF] => unusable("is UTF-16, and JSON Lines is UTF-8; save it as UTF-8"),
            [0x1F, 0x8B] => unusable("is compressed; unpack it with gunzip"),
            [b'[', _] => unusable(
                "is a JSON array, and JSON Lines has one object on each line; `jq -c '.[]'` converts it",
            ),
            _ => Ok(Self { path: path.into(), file }),
        }
    }

    /// Each line that is not blank. Of one that is over the limit, only enough to tell is kept.
    pub fn lines(&self) -> impl Iterator<Item = Result<(Place, Vec<u8>), Error>> {
        let (mut reader, mut number, mut offset) = (BufReader::new(&self.file), 0, 0);
        let mut next = move || -> io::Result<_> {
            loop {
                let mut text = Vec::new();
                let length =
                    reader.by_ref().take(limits::BODY_BYTES as u64 + 1).read_until(b'\n', &mut text)?;
                if length == 0 {
                    return Ok(None);
                }
                let skipped = if text.ends_with(b"\n") { 0 } else { reader.skip_until(b'\n')? };
                number += 1;
                let place = Place { number, offset, length };
                offset += (length + skipped) as u64;
                let visible = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii();
                if !visible.is_empty() || skipped > 0 {
                    return Ok(Some((place, text)));
                }
            }
        };
        std::iter::from_fn(move || next().map_err(|cause| self.unreadable(cause)).transpose())
    }

    pub fn read(&self, place: Place) -> Result<Vec<u8>, Error> {
        let mut text = vec![0; place.length];
        self.file.read_exact_at(&mut text, place.offset).map_err(|cause| self.unreadable(cause))?;
        Ok(text)
    }

    pub fn changed(&self) -> Error {
        Error::Unusable(format!("{} changed while the job ran; run the command again", self.path.display()))
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        Error::io(format!("read {}", self.path.display()))(cause)
    }
}

/// A digest that stands in for a text of any length.
pub(super) fn fingerprint(text: &str) -> u128 {
    Sha256::digest(text)[..16].iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

pub(super) struct Identity {
    pub custom_id: String,
    /// Tells an answer to this line from one to another request or model with the same `custom_id`.
    pub request: u128,
}

pub(super) struct Line {
    pub identity: Identity,
    pub asked: Result<Asked>,
}

impl Line {
    /// Fails if the line has no `custom_id`. Other faults are in `asked`.
    pub fn parse(model: &ServedModel, text: &[u8]) -> Result<Self> {
        if text.len() > limits::BODY_BYTES {
            return Err(ApiError::bad_request(format!(
                "the line is over the limit of {} bytes",
                limits::BODY_BYTES
            )));
        }
        let mut fields = Fields::of_root(parse_json(text.trim_ascii_end())?)?;
        let request = fingerprint(&json!([model.digest, fields.rest()]).to_string());
        let identity = Identity { custom_id: fields.require("custom_id")?, request };
        Ok(Self { identity, asked: read_request(model, fields) })
    }
}

fn read_request(model: &ServedModel, mut fields: Fields) -> Result<Asked> {
    if fields.take::<String>("method")?.is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
        return Err(fields.error("method", "must be POST"));
    }
    let url: String = fields.require("url")?;
    let route = Route::ALL.into_iter().find(|route| route.path() == url).ok_or_else(|| {
        fields.error(
            "url",
            format!("is {url:?}, but must be one of {}", Route::ALL.map(Route::path).join(", ")),
        )
    })?;
    let body = fields
        .value("body")
        .filter(Value::is_object)
        .ok_or_else(|| fields.error("body", "must be an object"))?;
    match route.read(model, body)? {
        asked if asked.streams => Err(ApiError::field("stream", "cannot be true in a batch")),
        asked => Ok(asked),
    }
}
