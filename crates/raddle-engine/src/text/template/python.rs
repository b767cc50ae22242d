//! The places where templates lean on Python, and minijinja alone would answer otherwise.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::pycompat;

use super::repr;

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(call_method);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&repr::to_str(value)?)?));
    environment.add_filter("string", |value: &Value| repr::to_str(value));
    environment.add_filter("trim", |value: &Value, set: Option<&str>| {
        Ok::<_, Error>(repr::to_str(value)?.trim_matches(stripped(set)).to_owned())
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
    });
}

/// Python's methods. `pycompat` has them all, but strips by Rust's idea of white space.
fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let set = || from_args(args).map(|(set,)| stripped(set));
    match (value.as_str(), method) {
        (Some(text), "strip") => Ok(text.trim_matches(set()?).into()),
        (Some(text), "lstrip") => Ok(text.trim_start_matches(set()?).into()),
        (Some(text), "rstrip") => Ok(text.trim_end_matches(set()?).into()),
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// What `str.strip(set)` removes. Python's white space includes the four ASCII separators.
fn stripped(set: Option<&str>) -> impl Fn(char) -> bool {
    move |c| set.map_or(c.is_whitespace() || ('\x1c'..='\x1f').contains(&c), |set| set.contains(c))
}
