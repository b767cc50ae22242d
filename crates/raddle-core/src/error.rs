use raddle_cuda::CudaError;

/// What can go wrong with a tensor, an operator call or a device.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Shapes, types, sizes or index values that the call does not take.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused to map memory or a file.
    #[error(
        "could not map {bytes} bytes of host memory ({cause}); choose a smaller model, context, cache or table"
    )]
    HostMemory {
        /// The size that was asked for.
        bytes: usize,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// A table or a filter could not get the memory that it needs.
    #[error("{0}")]
    NoRoom(String),
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: std::path::PathBuf,
        /// The system's reason.
        cause: std::io::Error,
    },
    /// The driver, the compiler or a kernel failed.
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// The simulator refused a launch, or found a mistake in a kernel.
    #[error(transparent)]
    Sim(#[from] raddle_sim::Error),
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Builds an [`Error::Invalid`] from a format string.
#[macro_export]
macro_rules! invalid {
    ($($message:tt)+) => { $crate::Error::Invalid(format!($($message)+)) };
}

/// Returns an [`Error::Invalid`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::invalid!($($message)+).into());
        }
    };
}
