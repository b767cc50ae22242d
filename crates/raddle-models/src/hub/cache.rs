//! One model's part of the Hugging Face cache, in the layout that the Python client also uses.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{ModelError, Result};

pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        Self { folder: root.join(format!("models--{}", id.replace('/', "--"))) }
    }

    /// The revision that the main branch had when it was last downloaded.
    pub fn current(&self) -> Option<Snapshot> {
        fs::read_to_string(self.branch()).ok().map(|commit| self.snapshot(commit.trim()))
    }

    pub fn make_current(&self, commit: &str) -> Result<()> {
        write(&self.branch(), commit)
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot {
            folder: self.folder.join("snapshots").join(commit),
            absences: self.folder.join(".no_exist").join(commit),
        }
    }

    fn branch(&self) -> PathBuf {
        self.folder.join("refs").join("main")
    }
}

/// The cached files of one revision.
pub(super) struct Snapshot {
    pub folder: PathBuf,
    /// Holds an empty file for each name that the revision is known not to have.
    absences: PathBuf,
}

impl Snapshot {
    pub fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether `file` is either here or known not to exist.
    pub fn knows(&self, file: &str) -> bool {
        self.has(file) || self.absences.join(file).is_file()
    }

    pub fn record_absence(&self, file: &str) -> Result<()> {
        write(&self.absences.join(file), "")
    }
}

fn write(path: &Path, contents: &str) -> Result<()> {
    let folder = path.parent().expect("the path is inside the cache");
    let replace = || {
        fs::create_dir_all(folder)?;
        let temporary = path.with_extension(format!("{}.incomplete", std::process::id()));
        fs::write(&temporary, contents)?;
        fs::rename(temporary, path)
    };
    replace().map_err(ModelError::io(path))
}
