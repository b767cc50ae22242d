//! Compiles CUDA C++ to CUBINs at run time, with NVRTC and a cache on disk.
//!
//! None of this needs a GPU or a driver. The output is machine code for one architecture and not PTX,
//! because a driver refuses PTX from any newer compiler but loads CUBINs from its whole major version.

mod cache;
mod environment;
mod error;
mod kernel;
mod nvrtc;
mod search;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod wheel;

use std::collections::BTreeMap;
use std::path::Path;

use rayon::prelude::*;

use cache::{Cache, Key};
use environment::Environment;
pub use environment::cache_dir;
pub use error::CompilerError;
pub use kernel::{Arch, Kernel, Source};
use nvrtc::{Nvrtc, Program};

/// An NVRTC library and the cache of what it has compiled.
#[derive(Debug)]
pub struct Compiler {
    nvrtc: Nvrtc,
    cache: Cache,
    refuse_spills: bool,
}

impl Compiler {
    /// Finds an NVRTC whose output the driver can load. Never installs one.
    ///
    /// `driver` is the driver's CUDA version as `cuDriverGetVersion` gives it (13000), or `None` without a
    /// driver. If `RADDLE_NVRTC` names a file or folder, nothing else is tried. Otherwise the order is: CUDA
    /// toolkits, the loader's search path, the active Python environment, Raddle's cache, and the packages
    /// of `python3`.
    pub fn find(driver: Option<u32>) -> Result<Self, CompilerError> {
        let environment = Environment::of_process();
        Ok(Self::new(search::find(&environment, driver)?, &environment))
    }

    /// As [`find`](Self::find), but with none found has pip put the pinned wheel in Raddle's cache.
    pub fn find_or_install(driver: u32) -> Result<Self, CompilerError> {
        let environment = Environment::of_process();
        Ok(Self::new(search::find_or_install(&environment, driver)?, &environment))
    }

    fn new(nvrtc: Nvrtc, environment: &Environment) -> Self {
        let cache = Cache::new(environment.cache.as_ref().map(|root| root.join("kernels")));
        Self { nvrtc, cache, refuse_spills: false }
    }

    /// NVRTC's major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.nvrtc.version
    }

    /// The NVRTC library's file.
    pub fn path(&self) -> &Path {
        &self.nvrtc.path
    }

    /// Makes a register spill a compile error.
    #[must_use]
    pub fn refuse_spills(self) -> Self {
        Self { refuse_spills: true, ..self }
    }

    /// Returns one CUBIN for each kernel, in order.
    ///
    /// Those not in the cache are compiled in parallel. Kernels that differ at most in their entry point are
    /// compiled once.
    pub fn compile(&self, kernels: &[Kernel], arch: Arch) -> Result<Vec<Vec<u8>>, CompilerError> {
        if !self.nvrtc.supports(arch) {
            let (path, version) = (self.path().to_owned(), self.version());
            return Err(CompilerError::UnsupportedArch { path, version, arch });
        }

        let keys: Vec<Key> = kernels
            .par_iter()
            .map(|kernel| Key::new(&self.nvrtc.build, &self.program(kernel, arch)))
            .collect();
        let distinct: BTreeMap<&Key, &Kernel> = keys.iter().zip(kernels).collect();
        let cubins: BTreeMap<&Key, Vec<u8>> = distinct
            .into_par_iter()
            .map(|(key, kernel)| Ok((key, self.cubin(key, kernel, arch)?)))
            .collect::<Result<_, CompilerError>>()?;

        let checked = |(key, kernel): (&Key, &Kernel)| {
            let cubin = &cubins[key];
            if !defines_entry(cubin, kernel.entry) {
                return Err(CompilerError::MissingEntry { kernel: kernel.to_string(), arch });
            }
            Ok(cubin.clone())
        };
        keys.iter().zip(kernels).map(checked).collect()
    }

    fn cubin(&self, key: &Key, kernel: &Kernel, arch: Arch) -> Result<Vec<u8>, CompilerError> {
        if let Some(cubin) = self.cache.read(key) {
            return Ok(cubin);
        }
        tracing::debug!("compiling {kernel} for {arch}");
        let failed = |log| CompilerError::Compile { kernel: kernel.to_string(), arch, log };
        let cubin = self.nvrtc.compile(&self.program(kernel, arch)).map_err(failed)?;
        self.cache.write(key, &cubin);
        Ok(cubin)
    }

    fn program(&self, kernel: &Kernel, arch: Arch) -> Program {
        let mut options = vec![format!("--gpu-architecture={arch}")];
        options.extend(
            ["--std=c++17", "--device-as-default-execution-space", "--generate-line-info"].map(String::from),
        );
        if self.version() >= (12, 9) {
            // NVRTC would otherwise keep a second copy of everything in the driver's cache.
            options.push("--no-cache".into());
        }
        if self.refuse_spills {
            options
                .extend(["--warn-on-spills", "--warning-as-error"].map(|o| format!("--ptxas-options={o}")));
        }
        options.extend(kernel.defines.iter().map(|(name, value)| format!("-D{name}={value}")));

        let shared = crate::HEADERS.iter().map(|&(name, text)| Source { name, text });
        let headers = shared.chain(kernel.headers.iter().cloned()).collect();
        Program { source: kernel.source.clone(), headers, options }
    }
}

/// Whether `cubin` holds the function `entry`, whose code is then in a section named after it.
fn defines_entry(cubin: &[u8], entry: &str) -> bool {
    let section = format!(".text.{entry}");
    cubin.split(|&byte| byte == 0).any(|name| name == section.as_bytes())
}
