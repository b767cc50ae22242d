//! The records of a job. The file is its own journal: each record is appended whole, as soon as it is known.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::input::{Identity, fingerprint};
use crate::Error;
use crate::error::ApiError;

const ID_PREFIX: &str = "batch_req_";

/// What a line of an earlier run's output is.
enum Earlier {
    Answer {
        custom_id: u128,
        request: u128,
    },
    /// An error, which gets another try, or what a kill left of a record.
    Dropped,
    Foreign,
}

impl Earlier {
    fn of(line: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Record {
            id: String,
            custom_id: Option<String>,
            error: Option<IgnoredAny>,
        }
        let Ok(Record { id, custom_id, error }) = serde_json::from_slice(line) else {
            let start = format!(r#"{{"id":"{ID_PREFIX}"#);
            let is_torn = !line.ends_with(b"\n") && line.iter().zip(start.as_bytes()).all(|(a, b)| a == b);
            return if is_torn || line.trim_ascii().is_empty() { Self::Dropped } else { Self::Foreign };
        };
        let request = id.strip_prefix(ID_PREFIX).and_then(|digits| u128::from_str_radix(digits, 16).ok());
        match (request, custom_id, error) {
            (Some(_), _, Some(_)) => Self::Dropped,
            (Some(request), Some(custom_id), None) => {
                Self::Answer { custom_id: fingerprint(&custom_id), request }
            }
            _ => Self::Foreign,
        }
    }
}

pub(super) struct Output {
    path: PathBuf,
    /// Locked, so that two runs cannot both answer a line.
    file: File,
    /// The request that each `custom_id` had in earlier runs.
    answered: HashMap<u128, u128>,
}

impl Output {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let unusable = |fault: &str| Err(Error::Unusable(format!("{} {fault}", path.display())));
        let failed = || Error::io(format!("write {}", path.display()));
        if path == Path::new("-") || path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return unusable("is not a plain file, which a job needs to resume; name a file");
        }
        let file = File::options().read(true).append(true).create(true).open(path).map_err(failed())?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return unusable("is being written by another run; wait for it"),
            locked => locked.map_err(io::Error::from).map_err(failed())?,
        }
        let mut output =
            Self { path: path.canonicalize().map_err(failed())?, file, answered: HashMap::new() };
        let (mut is_clean, mut reader, mut line) = (true, BufReader::new(&output.file), Vec::new());
        while reader.read_until(b'\n', &mut line).map_err(failed())? > 0 {
            match Earlier::of(&line) {
                Earlier::Answer { custom_id, request } => {
                    output.answered.insert(custom_id, request);
                    is_clean &= line.ends_with(b"\n");
                }
                Earlier::Dropped => is_clean = false,
                Earlier::Foreign => {
                    return unusable("holds something other than a job's records; name a new file");
                }
            }
            line.clear();
        }
        if !is_clean {
            output.keep_only_answers().map_err(failed())?;
        }
        Ok(output)
    }

    /// Renames a copy over the file, so that a kill in between loses nothing.
    fn keep_only_answers(&mut self) -> io::Result<()> {
        let copy = NamedTempFile::new_in(self.folder())?;
        copy.as_file().lock()?;
        copy.as_file().set_permissions(self.file.metadata()?.permissions())?;
        let mut writer = BufWriter::new(copy.as_file());
        self.file.rewind()?;
        for line in BufReader::new(&self.file).split(b'\n') {
            let mut line = line?;
            line.push(b'\n');
            if matches!(Earlier::of(&line), Earlier::Answer { .. }) {
                writer.write_all(&line)?;
            }
        }
        writer.into_inner()?.sync_all()?;
        self.file = copy.persist(&self.path)?;
        Ok(())
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Whether an earlier run answered this line. An answer to another request under its id is an error.
    pub fn has_answer(&self, identity: &Identity, line: usize) -> Result<bool, Error> {
        match self.answered.get(&fingerprint(&identity.custom_id)) {
            Some(&request) if request != identity.request => Err(Error::Unusable(format!(
                "{} has an answer for {:?} from another model, or to another request than line {line}; \
                 name a new file",
                self.path.display(),
                identity.custom_id
            ))),
            earlier => Ok(earlier.is_some()),
        }
    }

    pub fn answer(&mut self, Identity { custom_id, request }: &Identity, body: Value) -> Result<(), Error> {
        let response = json!({"status_code": 200, "request_id": body["id"], "body": body});
        self.append(*request, Some(custom_id), response, Value::Null)
    }

    pub fn error(&mut self, line: usize, custom_id: Option<&str>, error: &ApiError) -> Result<(), Error> {
        let code = error.code.unwrap_or(error.kind());
        let error = json!({"code": code, "message": error.message, "param": error.param, "line": line});
        self.append(Uuid::new_v4().as_u128(), custom_id, Value::Null, error)
    }

    fn append(
        &mut self,
        id: u128,
        custom_id: Option<&str>,
        response: Value,
        error: Value,
    ) -> Result<(), Error> {
        let id = format!("{ID_PREFIX}{id:032x}");
        let record = json!({"id": id, "custom_id": custom_id, "response": response, "error": error});
        self.file.write_all(format!("{record}\n").as_bytes()).map_err(|cause| self.unwritable(cause))
    }

    pub fn sync(&self) -> Result<(), Error> {
        self.file.sync_all().map_err(|cause| self.unwritable(cause))
    }

    fn unwritable(&self, cause: io::Error) -> Error {
        Error::io(format!("write {}", self.path.display()))(cause)
    }
}
