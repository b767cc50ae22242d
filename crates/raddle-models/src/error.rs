//! Why a model could not be found or read.

use std::io;
use std::path::{Path, PathBuf};

/// The result of finding or reading a model.
pub type Result<T, E = ModelError> = std::result::Result<T, E>;

/// Why a model could not be found or read. Each message is complete: it names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message says what it and its fields mean")]
pub enum ModelError {
    #[error("there is no folder {path:?}: give a model's folder, or a Hub id of the form OWNER/NAME")]
    NoSuchFolder { path: PathBuf },

    #[error("{path} is a file: give the folder that holds config.json and the safetensors weights")]
    NotAFolder { path: PathBuf },

    #[error(
        "{id} is not a folder, and the Hub has no such model or denies access to it: \
         check the spelling, or set HF_TOKEN to a token that may read it"
    )]
    UnknownModel { id: String },

    #[error("{id} is gated: accept its terms at {endpoint}/{id}, then set HF_TOKEN to that account's token")]
    Gated { id: String, endpoint: String },

    #[error(
        "cannot download {id} from {endpoint} ({cause}): check the network and try again, \
         or give a model's folder"
    )]
    Unreachable { id: String, endpoint: String, cause: String },

    #[error(
        "HF_HUB_OFFLINE is set, and the cache at {cache} has no {file} for {id}: \
         unset it to download the model, or give a model's folder"
    )]
    NotCached { id: String, file: String, cache: PathBuf },

    #[error("cannot download {file} of {id} ({cause}): try again; the files that are complete are kept")]
    Download { id: String, file: String, cause: String },

    #[error("cannot set up downloads ({cause}): check HF_ENDPOINT and the other HF_* variables")]
    HubClient { cause: String },

    #[error(
        "cannot write to the cache at {cache} ({cause}): make room, or set HF_HUB_CACHE to another folder"
    )]
    Cache { cache: PathBuf, cause: io::Error },

    #[error("{id} has no {file}, which Raddle needs: use a copy of the model saved by transformers")]
    MissingFromHub { id: String, file: String },

    #[error(
        "{model} has {found}, but Raddle needs model.safetensors or model.safetensors.index.json: \
         use a copy of the model that transformers saved as safetensors"
    )]
    NoSafetensors { model: String, found: String },

    #[error("{path} is missing: check that this is the model's folder, or download the model again")]
    MissingFile { path: PathBuf },

    #[error("{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")]
    LfsPointer { path: PathBuf },

    #[error(
        "{path} {problem}: if it is the file that you meant, download or save it again (from the Hub's cache, delete it first)"
    )]
    Damaged { path: PathBuf, problem: String },

    #[error("{path} is not valid JSON ({cause}): correct it, or download it again")]
    InvalidJson { path: PathBuf, cause: String },

    #[error("{path} is not UTF-8 text: save it as UTF-8")]
    NotUtf8 { path: PathBuf },

    #[error("{path}: `{key}` is {value}, but {rule}")]
    Setting { path: PathBuf, key: String, value: String, rule: String },

    #[error("{path} has no tensor `{name}`: check that config.json belongs to these weights")]
    MissingTensor { path: PathBuf, name: String },

    #[error(
        "{path}: tensor `{name}` has shape {found:?}, but config.json implies {expected:?}: \
         check that it belongs to these weights"
    )]
    TensorShape { path: PathBuf, name: String, found: Vec<usize>, expected: Vec<usize> },

    #[error(
        "{path}: tensor `{name}` is stored as {dtype} with no scales: use a checkpoint in bf16, f16 or f32"
    )]
    TensorType { path: PathBuf, name: String, dtype: String },

    #[error(
        "{path} contradicts the layer `{layer}`, where {problem}: \
         correct its quantization settings, or check that it belongs to these weights"
    )]
    Mislabelled { path: PathBuf, layer: String, problem: String },

    #[error(
        "{path} has the quantized layer `{layer}`, but config.json has no `{key}`: \
         use the config that was saved with these weights"
    )]
    Unlabelled { path: PathBuf, layer: String, key: &'static str },

    #[error("there is no file {path:?}: give a checkpoint, or on the Hub OWNER/NAME or OWNER/NAME/FILE")]
    NoSuchFile { path: PathBuf },

    #[error("{model} has {found}: name one checkpoint, as {model}/FILE")]
    NoSingleCheckpoint { model: String, found: String },

    #[error("{path} holds {found}, but must be a checkpoint of GTR for object detection")]
    NotADetector { path: PathBuf, found: String },

    #[error("{path} exists, and is not an empty folder: remove it, or choose another")]
    Occupied { path: PathBuf },

    #[error("cannot access {path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },

    #[error(transparent)]
    Core(#[from] raddle_core::Error),
}

impl ModelError {
    /// Adds `path` to an I/O error, for `map_err`.
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}
