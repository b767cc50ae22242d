use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use raddle::{DType, DeviceChoice, GenerateOptions, Llm, LoadOptions};
use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> String {
    format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load(model: &str, dtype: Option<DType>) -> Llm {
    let mut options = LoadOptions::default();
    (options.device, options.dtype) = (DeviceChoice::Cpu, dtype);
    Llm::load_with(model, &options).unwrap_or_else(|error| panic!("{error}"))
}

/// Exactly `tokens` of the likeliest tokens.
pub fn greedy(tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.ignore_eos) = (Some(tokens), true);
    (options.temperature, options.repetition_penalty) = (Some(0.0), Some(1.0));
    options
}

/// A copy of a fixture that a test may change.
pub struct Copy(TempDir);

impl Copy {
    pub fn of(name: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn set(self, file: &str, key: &str, value: impl Into<Value>) -> Self {
        let mut json = read_json(self.file(file));
        json[key] = value.into();
        fs::write(self.file(file), json.to_string()).unwrap();
        self
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.file(file)).unwrap();
        change(&mut bytes);
        fs::write(self.file(file), bytes).unwrap();
        self
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.file(file)).unwrap();
        self
    }
}

/// The binary, with no GPU and no network in view.
pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_raddle"));
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", "").env("HF_HUB_OFFLINE", "1");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run(arguments: &[&str], stdin: impl AsRef<[u8]>) -> Output {
    let mut child = command(arguments).spawn().unwrap();
    // A command that fails early may close its end first.
    let _ = child.stdin.take().unwrap().write_all(stdin.as_ref());
    child.wait_with_output().unwrap()
}

/// The standard output of a command that must succeed.
pub fn stdout(arguments: &[&str], stdin: &str) -> String {
    let output = run(arguments, stdin);
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The object that a command prints with `--json`.
pub fn json(arguments: &[&str], stdin: &str) -> Value {
    serde_json::from_str(&stdout(&[arguments, &["--json"]].concat(), stdin)).unwrap()
}

/// Waits for another process. The deadline only turns a hang into a failure.
#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        std::thread::sleep(Duration::from_millis(5));
    }
}
