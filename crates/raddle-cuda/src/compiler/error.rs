//! What can go wrong between a kernel's source and its CUBIN.

use std::path::PathBuf;

use super::Arch;

/// Why there is no compiler, or no CUBIN. Each message names its remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompilerError {
    /// The driver predates CUDA 12.
    #[error(
        "the NVIDIA driver is for CUDA {}.{}, and Raddle needs CUDA 12 or later; update the driver to \
         release 525 or later", .driver / 1000, .driver % 1000 / 10
    )]
    OldDriver {
        /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
        driver: u32,
    },

    /// `RADDLE_NVRTC` is set and leads to no usable library.
    #[error(
        "RADDLE_NVRTC is set to {}, but {cause}; point it at a usable libnvrtc.so or its folder, or unset it",
        .setting.display()
    )]
    BadSetting {
        /// The setting's value.
        setting: PathBuf,
        /// What is wrong with it.
        cause: String,
    },

    /// The search found no usable library.
    #[error("found no usable CUDA compiler (NVRTC){}; install it with:\n  {command}", aside(.rejected))]
    NotFound {
        /// Why each library that was found would not do.
        rejected: Vec<String>,
        /// The shell command that installs one where Raddle looks.
        command: String,
    },

    /// The search found no usable library, and none could be installed.
    #[error(
        "found no usable CUDA compiler (NVRTC){} and cannot install it: {cause}\n\
         Given Python, pip and a network, this installs it:\n  {command}", aside(.rejected)
    )]
    Install {
        /// Why each library that was found would not do.
        rejected: Vec<String>,
        /// What stopped the installation.
        cause: String,
        /// The shell command that installs one where Raddle looks.
        command: String,
    },

    /// The platform names no cache folder for this user.
    #[error("this user has no cache folder; set RADDLE_CACHE_DIR to a writable folder")]
    NoCacheDir,

    /// This NVRTC does not know the card.
    #[error(
        "NVRTC {}.{} ({}) cannot compile for {arch}; set RADDLE_NVRTC to the NVRTC of a CUDA release that \
         supports this card", .version.0, .version.1, .path.display()
    )]
    UnsupportedArch {
        /// The library's file.
        path: PathBuf,
        /// Its major and minor version.
        version: (u32, u32),
        /// The architecture asked for.
        arch: Arch,
    },

    /// NVRTC rejected a kernel.
    #[error("kernel {kernel} does not compile for {arch}:\n{log}")]
    Compile {
        /// The kernel's entry point, file and defines.
        kernel: String,
        /// The architecture asked for.
        arch: Arch,
        /// NVRTC's diagnostics.
        log: String,
    },

    /// A kernel's file compiled, but without its entry point.
    #[error(
        "kernel {kernel} is not in its file when compiled for {arch}; declare it `extern \"C\" __global__`"
    )]
    MissingEntry {
        /// The kernel's entry point, file and defines.
        kernel: String,
        /// The architecture asked for.
        arch: Arch,
    },
}

fn aside(remarks: &[String]) -> String {
    if remarks.is_empty() { String::new() } else { format!(" ({})", remarks.join("; ")) }
}
