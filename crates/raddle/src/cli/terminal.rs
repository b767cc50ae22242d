//! The standard streams.

use std::io::{self, Write};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// `println!`, but a closed pipe is an error and not a panic.
macro_rules! say {
    ($($argument:tt)*) => {{
        use std::io::Write;
        writeln!(std::io::stdout(), $($argument)*)
    }};
}
pub(crate) use say;

/// Whether the reader of standard output has gone.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints one line of JSON.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(say!("{}", serde_json::to_string(value)?)?)
}

/// Prints a piece of a line at once.
pub fn print_now(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// The UTF-8 text of a file, or of standard input for `-`, as if it had been saved with no byte-order mark
/// and with Unix line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let (name, text) = match path.to_str() {
        Some("-") => ("standard input".into(), io::read_to_string(io::stdin())),
        _ => (path.to_string_lossy(), fs::read_to_string(path)),
    };
    let text = text.map_err(|cause| anyhow!("cannot read {name}: {cause}"))?;
    ensure!(
        !text.starts_with("version https://git-lfs"),
        "{name} is a Git LFS pointer, not the text: run `git lfs pull`"
    );
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Shows Raddle's own notes and warnings, and no other library's.
pub fn log_to_stderr() {
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let filter = Targets::new().with_target("raddle", Level::INFO);
    // It fails only if it has been done before.
    let _ = tracing_subscriber::registry().with(layer.event_format(Note)).with(filter).try_init();
}

struct Note;

impl<S, N> FormatEvent<S, N> for Note
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        writer.write_str(if *event.metadata().level() == Level::INFO { "note: " } else { "warning: " })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
