//! One model's newest revision on the Hub.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::time::Duration;
use std::{env, fs, iter};

use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::DecimalBytes;

use super::cache::Snapshot;
use super::progress::Bar;
use crate::error::{ModelError, Result};

/// Few enough that a machine without a network hears so within a second.
const RETRIES: usize = 2;
const DEFAULT_TIMEOUT_SECONDS: u64 = 20;

pub(super) struct Remote {
    source: Source,
    repository: HFRepositorySync<RepoTypeModel>,
    commit: String,
    sizes: BTreeMap<String, u64>,
}

impl Remote {
    /// Asks the Hub for the newest commit of `id` and its files.
    pub fn connect(id: &str) -> Result<Self> {
        let (client, endpoint) =
            client().map_err(|cause| ModelError::HubClient { cause: root_cause(&cause) })?;
        let source = Source { id: id.to_owned(), endpoint };
        let (owner, name) = hf_hub::split_id(id);
        let repository = client.model(owner, name);

        let explain = |error| source.explain("the list of files", error);
        let commit = repository.info().send().map_err(explain)?.sha;
        let commit = commit.ok_or_else(|| explain(HFError::malformed_response("the commit")))?;
        let tree = repository.list_tree().revision(&commit).recursive(true).send().map_err(explain)?;
        let sizes = tree.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } => Some((path, size)),
            RepoTreeEntry::Directory { .. } => None,
        });
        Ok(Self { source, repository, commit, sizes: sizes.collect() })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn has(&self, file: &str) -> bool {
        self.sizes.contains_key(file)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.sizes.keys().map(String::as_str)
    }

    /// Logs how much of `files` is still to be downloaded into `snapshot`, if any.
    pub fn announce(&self, files: &[String], snapshot: &Snapshot) {
        let bytes =
            files.iter().filter(|file| !snapshot.has(file)).filter_map(|file| self.sizes.get(file)).sum();
        if bytes > 0 {
            let (id, folder) = (&self.source.id, snapshot.folder.display());
            tracing::info!("downloading {id} ({}) to {folder}", DecimalBytes(bytes));
        }
    }

    /// Downloads those of `files` that the cache lacks, in order, provided that the Hub has them all.
    pub fn fetch(&self, files: &[impl AsRef<str>]) -> Result<()> {
        let mut files = files.iter().map(AsRef::as_ref);
        if let Some(file) = files.clone().find(|file| !self.has(file)) {
            return Err(ModelError::MissingFromHub { id: self.source.id.clone(), file: file.to_owned() });
        }
        files.try_for_each(|file| self.fetch_one(file, self.sizes[file]))
    }

    fn fetch_one(&self, file: &str, size: u64) -> Result<()> {
        // The first answer may be a damaged copy in the cache.
        if self.received_bytes(file, size)? == size {
            return Ok(());
        }
        match self.received_bytes(file, size)? {
            received if received == size => Ok(()),
            received => Err(self.source.failed(file, format!("received {received} bytes instead of {size}"))),
        }
    }

    /// Gets a file, and keeps it only if it has the right size.
    fn received_bytes(&self, file: &str, size: u64) -> Result<u64> {
        let request = self.repository.download_file().filename(file).revision(&self.commit);
        let sent = request.progress(Bar::new(file, size)).send();
        let path = sent.map_err(|error| self.source.explain(file, error))?;

        // hf-hub keeps whatever body it is sent, even a server's error page.
        let received = path.metadata().map_err(ModelError::io(&path))?.len();
        if received != size {
            discard(&path).map_err(ModelError::io(&path))?;
        }
        Ok(received)
    }
}

/// The client that the `HF_*` variables describe, and its endpoint.
fn client() -> Result<(HFClientSync, String), HFError> {
    let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(DEFAULT_TIMEOUT_SECONDS), |text| {
        let invalid = |_| HFError::Other(format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}, not whole seconds"));
        text.parse().map_err(invalid)
    })?;
    // hf-hub's own client waits forever on a connection that has gone silent.
    let http = reqwest::Client::builder()
        .user_agent(concat!("raddle/", env!("CARGO_PKG_VERSION")))
        .read_timeout(Duration::from_secs(seconds))
        .build()?;
    let client = HFClient::builder().client(http).retry_max_attempts(RETRIES).build()?;
    let endpoint = client.endpoint().to_owned();
    Ok((HFClientSync::from_inner(client)?, endpoint))
}

/// Removes a cached file: the link in the snapshot, and the blob behind it.
fn discard(link: &Path) -> std::io::Result<()> {
    if link.is_symlink() {
        fs::remove_file(link.canonicalize()?)?;
    }
    fs::remove_file(link)
}

/// What the messages about a download name.
struct Source {
    id: String,
    endpoint: String,
}

impl Source {
    fn explain(&self, file: &str, error: HFError) -> ModelError {
        let (id, endpoint) = (self.id.clone(), self.endpoint.clone());
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context }
                if context.error_code.as_deref() == Some("GatedRepo") =>
            {
                ModelError::Gated { id, endpoint }
            }
            // The Hub answers 401 for an unknown id, so as not to reveal which private models exist.
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
                ModelError::UnknownModel { id }
            }
            HFError::Request { ref source, .. } if source.is_request() => {
                ModelError::Unreachable { id, endpoint, cause: root_cause(&error) }
            }
            HFError::Io(cause) => ModelError::Cache { cache: hf_hub::resolve_cache_dir(), cause },
            HFError::CacheLockTimeout { .. } => {
                self.failed(file, "another process is fetching it".to_owned())
            }
            _ => self.failed(file, root_cause(&error)),
        }
    }

    fn failed(&self, file: &str, cause: String) -> ModelError {
        ModelError::Download { id: self.id.clone(), file: file.to_owned(), cause }
    }
}

/// The innermost error, such as "Connection refused": the outer ones say only that a request failed.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}
