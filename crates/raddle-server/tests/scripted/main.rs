//! The server and the batch job over an engine that follows a script.

mod access;
mod bad_requests;
mod batch;
mod faults;
mod grammars;
mod parsers;
mod prompts;
mod responses;
mod script;
mod support;
mod text;
