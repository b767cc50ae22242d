//! The Jinja environment of transformers, on minijinja.

use std::error::Error as _;
use std::fmt::Write;
use std::iter;

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::sources::Source;
use super::{json, python};
use crate::text::{Result, TextError};

/// Allows macros about thirty calls deep, which fits the stack of any thread.
const RECURSION_LIMIT: usize = 200;

pub(super) struct Template {
    environment: Environment<'static>,
    name: String,
}

impl Template {
    pub fn compile(source: Source) -> Result<Self> {
        let name = source.path.display().to_string();
        let mut environment = environment().map_err(explain)?;
        let mut text = source.text.replace("\r\n", "\n").replace('\r', "\n");
        while let Err(error) = environment.add_template_owned(name.clone(), text.clone()) {
            text = without_generation_tag(text, &error).ok_or_else(|| explain(error))?;
        }
        Ok(Self { environment, name })
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.environment.get_template(&self.name).is_ok_and(|template| template.source().contains(text))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn render(&self, variables: Value) -> Result<String> {
        self.environment
            .get_template(&self.name)
            .and_then(|template| template.render(variables))
            .map_err(explain)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(RECURSION_LIMIT);
    environment.add_filter("tojson", json::tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    python::install(&mut environment);
    Ok(environment)
}

/// Mends the `{% generation %}` or `{% endgeneration %}` at which the parser stopped, if that is where.
///
/// The pair marks the assistant's text for training, and renders as a plain scope. minijinja takes no
/// new tags, and letting its parser find them spares the same words in strings and comments.
fn without_generation_tag(mut text: String, error: &Error) -> Option<String> {
    let range =
        error.range().filter(|_| error.detail().is_some_and(|d| d.starts_with("unknown statement")))?;
    let scope = match text.get(range.clone())? {
        "generation" => "with",
        "endgeneration" => "endwith",
        _ => return None,
    };
    text.replace_range(range, scope);
    Some(text)
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

fn raise_exception(reason: Value) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(reason.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is not a date format")))?;
    Ok(text)
}

fn explain(error: Error) -> TextError {
    let refusal = iter::successors(error.source(), |&cause| cause.source()).find_map(|c| c.downcast_ref());
    match refusal {
        Some(Refusal(reason)) => TextError::ChatRefused { reason: reason.clone() },
        None => TextError::Template { reason: error.to_string() },
    }
}
