//! Discovery and installation, on made-up machines with a stand-in NVRTC and Python.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::assert_error;
use crate::compiler::environment::Environment;
use crate::compiler::search::{find, find_or_install};
use crate::compiler::wheel::Wheel;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// A machine inside a temporary folder, with no NVRTC to begin with.
struct Machine {
    root: TempDir,
    environment: Environment,
}

impl Machine {
    fn new() -> Self {
        // The brackets would break a search that forgot to escape its patterns.
        let root = TempDir::with_prefix("a [machine]").unwrap();
        let at = |path| root.path().join(path);
        for program in ["python3", "ldconfig"] {
            symlink(Path::new(FIXTURES).join(program), at(program)).unwrap();
        }
        let environment = Environment {
            toolkits: vec![at("cuda-home")],
            toolkit_parent: Some(at("local")),
            library_path: vec![at("library-path")],
            ldconfig: at("ldconfig"),
            python_prefixes: vec![at("venv")],
            python: at("python3"),
            cache: Some(at("cache")),
            ..Environment::default()
        };
        Self { root, environment }
    }

    fn at(&self, path: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(path)
    }

    /// Builds a stand-in for NVRTC `major`.4 in `folder`, and returns its file.
    fn add_nvrtc(&self, folder: &str, major: u32) -> PathBuf {
        let library = self.at(folder).join(format!("libnvrtc.so.{major}"));
        fs::create_dir_all(self.at(folder)).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &format!("-DMAJOR={major}"), &format!("{FIXTURES}/nvrtc.c"), "-o"]);
        assert!(cc.arg(&library).status().unwrap().success());
        fs::copy(&library, library.with_file_name(format!("libnvrtc-builtins.so.{major}.4"))).unwrap();
        library
    }

    /// The arguments of each run of Python so far.
    fn python_runs(&self) -> String {
        fs::read_to_string(self.at("python-runs")).unwrap_or_default()
    }

    fn cache_entries(&self) -> Vec<PathBuf> {
        fs::read_dir(self.at("cache")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

#[test]
fn every_place_is_searched_in_order() {
    let best_first = [
        ("cuda-home/lib64", 12),
        ("local/cuda/lib64", 12),
        ("local/cuda-13.4/lib64", 13),
        ("local/cuda-12.4/lib64", 12),
        ("library-path", 13),
        ("system-libraries", 13),
        ("venv/lib/python3.12/site-packages/nvidia/cu13/lib", 13),
        ("venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", 12),
        ("venv/lib", 13),
        ("cache/nvrtc-13.0.88/nvidia/cu13/lib", 13),
        ("cache/nvrtc-12.8.93/nvidia/cuda_nvrtc/lib", 12),
        ("site-packages/nvidia/cu13/lib", 13),
    ];
    let machine = Machine::new();
    for (folder, major) in best_first.into_iter().rev() {
        let library = machine.add_nvrtc(folder, major);
        let found = find(&machine.environment, Some(13000)).unwrap();
        assert_eq!((found.path, found.version), (library, (major, 4)));
    }
    assert_eq!(machine.python_runs().lines().count(), 1, "Python is asked only when all else fails");
}

#[test]
fn the_setting_is_a_file_or_a_folder() {
    let mut machine = Machine::new();
    machine.add_nvrtc("cuda-home/lib64", 13);
    let library = machine.add_nvrtc("mine/lib", 12);
    for setting in [library.clone(), machine.at("mine/lib"), machine.at("mine")] {
        machine.environment.setting = Some(setting);
        assert_eq!(find(&machine.environment, None).unwrap().path, library);
    }
}

#[test]
fn a_wrong_setting_never_falls_back() {
    let mut machine = Machine::new();
    machine.add_nvrtc("cuda-home/lib64", 12);
    machine.add_nvrtc("new", 13);
    machine.add_nvrtc("halved", 12);
    fs::remove_file(machine.at("halved/libnvrtc-builtins.so.12.4")).unwrap();
    fs::write(machine.at("text"), "not a library").unwrap();

    for (setting, cause) in [
        ("missing", "there is no NVRTC library"),
        ("text", "does not load"),
        ("halved", "libnvrtc-builtins.so.12.4"),
        ("new", "too new"),
    ] {
        machine.environment.setting = Some(machine.at(setting));
        assert_error(find_or_install(&machine.environment, 12080), &["RADDLE_NVRTC", setting, cause]);
    }
    assert_eq!(machine.python_runs(), "");
}

#[test]
fn versions_that_cannot_work_are_passed_over_and_named() {
    let machine = Machine::new();
    machine.add_nvrtc("cuda-home/lib64", 13);
    machine.add_nvrtc("local/cuda/lib64", 11);
    assert_error(
        find(&machine.environment, Some(12020)),
        &["NVRTC 13.4", "driver's CUDA 12.2", "NVRTC 11.4", "nvidia-cuda-nvrtc-cu12=="],
    );
    assert_error(find(&machine.environment, Some(11080)), &["CUDA 11.8", "update the driver"]);

    // A newer minor version is no obstacle.
    let library = machine.add_nvrtc("library-path", 12);
    assert_eq!(find(&machine.environment, Some(12020)).unwrap().path, library);
}

#[test]
fn builds_of_one_version_are_told_apart() {
    let machine = Machine::new();
    let library = fs::read(machine.add_nvrtc("library-path", 13)).unwrap();
    let first = find(&machine.environment, None).unwrap();
    fs::write(machine.add_nvrtc("cuda-home", 13), [&library[..], b"patched"].concat()).unwrap();
    assert_ne!(first.build, find(&machine.environment, None).unwrap().build);
}

#[test]
fn the_drivers_wheel_is_installed_once() {
    for (driver, layout, major, requirement) in [
        (12040, "cuda_nvrtc", 12, "nvidia-cuda-nvrtc-cu12==12.8.93"),
        (13000, "cu13", 13, "nvidia-cuda-nvrtc==13.0.88"),
        (14000, "cu13", 13, "nvidia-cuda-nvrtc==13.0.88"),
    ] {
        let machine = Machine::new();
        machine.add_nvrtc(&format!("wheel/nvidia/{layout}/lib"), major);
        assert_error(find(&machine.environment, Some(driver)), &["pip install", requirement]);
        assert_eq!(machine.python_runs().matches(requirement).count(), 0);

        for _ in 0..2 {
            let nvrtc = find_or_install(&machine.environment, driver).unwrap();
            assert!(nvrtc.path.starts_with(machine.at("cache")));
        }
        assert_eq!(machine.python_runs().matches(requirement).count(), 1);
        assert_eq!(machine.cache_entries().len(), 1);
    }
}

#[test]
fn a_damaged_installation_is_replaced() {
    let machine = Machine::new();
    machine.add_nvrtc("wheel/nvidia/cu13/lib", 13);
    let library = machine.add_nvrtc("cache/nvrtc-13.0.88/nvidia/cu13/lib", 13);
    fs::write(&library, "").unwrap();
    assert_eq!(find_or_install(&machine.environment, 13000).unwrap().path, library);
}

#[test]
fn a_failed_installation_leaves_nothing_and_names_the_command() {
    let mut machine = Machine::new();
    let command = format!("--target '{}/cache/nvrtc-13.0.88' nvidia", machine.root.path().display());
    assert_error(find_or_install(&machine.environment, 13000), &["connection lost", &command]);
    assert_eq!(machine.cache_entries(), [] as [PathBuf; 0]);

    machine.environment.python = machine.at("no-python");
    assert_error(find_or_install(&machine.environment, 13000), &["cannot run", &command]);

    fs::write(machine.at("file"), "").unwrap();
    machine.environment.cache = Some(machine.at("file/cache"));
    assert_error(find_or_install(&machine.environment, 13000), &["cannot write", "RADDLE_CACHE_DIR"]);
}

#[test]
fn offline_nothing_is_downloaded() {
    let mut machine = Machine::new();
    machine.environment.offline = true;
    assert_error(find_or_install(&machine.environment, 13000), &["HF_HUB_OFFLINE", "pip install"]);
    assert!(!machine.python_runs().contains("pip"));
}

#[test]
fn the_tests_run_on_the_wheel_that_users_get() {
    let tools = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/tools.txt")).unwrap();
    assert!(tools.contains(&Wheel::PINNED[0].to_string()));
}
