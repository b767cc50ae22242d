//! The `raddle` command. Results go to standard output, and notes and errors to standard error.

mod batch;
mod bench;
mod chat;
mod gpu;
mod kernel;
mod model;
mod perplexity;
mod run;
mod serve;
mod served;
mod speaker;
mod terminal;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

/// Fast language-model inference on GPUs and CPUs.
#[derive(Parser)]
#[command(name = "raddle", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat when none is given
    Run(run::Arguments),
    /// Serve a model over OpenAI's HTTP API
    Serve(serve::Arguments),
    /// Answer a file of requests in OpenAI's batch format
    Batch(batch::Arguments),
    /// Time prefill and decode, beside the floor that memory bandwidth sets
    Bench(bench::Arguments),
    /// Measure how well a model predicts a text file
    Perplexity(perplexity::Arguments),
    /// Show the GPUs, the driver and the compiler that were found
    Gpu(gpu::Arguments),
    /// List, check or time the operators
    Kernel(kernel::Arguments),
}

/// vLLM also takes its flags with underscores.
fn with_underscores(arg: Arg) -> Arg {
    match arg.get_long().filter(|name| name.contains('-')).map(|name| name.replace('-', "_")) {
        Some(alias) => arg.alias(&*alias.leak()),
        None => arg,
    }
}

fn main() -> ExitCode {
    let like_vllm = |command: clap::Command| command.mut_args(with_underscores);
    let matches =
        Cli::command().mut_subcommand("serve", like_vllm).mut_subcommand("batch", like_vllm).get_matches();
    let Cli { command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    terminal::log_to_stderr();
    let result = match command {
        Command::Run(arguments) => arguments.run(),
        Command::Serve(arguments) => arguments.run(),
        Command::Batch(arguments) => arguments.run(),
        Command::Bench(arguments) => arguments.run(),
        Command::Perplexity(arguments) => arguments.run(),
        Command::Gpu(arguments) => arguments.run(),
        Command::Kernel(arguments) => arguments.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            // With standard error closed too, the exit status is all that is left.
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
