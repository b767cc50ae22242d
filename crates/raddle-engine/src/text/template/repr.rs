//! Python's `str` and `repr`.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

/// `str(value)`, where an undefined value is empty.
pub(super) fn to_str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.to_string()),
        _ => repr(value),
    }
}

fn repr(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<_> = value.try_iter()?.map(|item| repr(&item)).collect::<Result<_, _>>()?;
            match &items[..] {
                [only] if value.is_tuple() => format!("({only},)"),
                _ if value.is_tuple() => format!("({})", items.join(", ")),
                _ => format!("[{}]", items.join(", ")),
            }
        }
        ValueKind::Map => {
            let entry = |key| Ok(format!("{}: {}", repr(&key)?, repr(&value.get_item(&key)?)?));
            let entries: Vec<_> = value.try_iter()?.map(entry).collect::<Result<_, Error>>()?;
            format!("{{{}}}", entries.join(", "))
        }
        _ => value.to_string(),
    })
}

/// Rust's `Debug` picks the same digits and notation as Python, but writes `1e-7` for `1e-07`.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let (sign, size) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    format!("{digits}e{sign}{size:0>2}")
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        match (c, u32::from(c)) {
            _ if c == quote => out.extend(['\\', c]),
            ('\\' | '\n' | '\r' | '\t', _) => out.extend(c.escape_default()),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..=0xFF) => out += &format!("\\x{code:02x}"),
            (_, code @ ..=0xFFFF) => out += &format!("\\u{code:04x}"),
            (_, code) => out += &format!("\\U{code:08x}"),
        }
    }
    out.push(quote);
    out
}

/// Past a string's first character, `escape_debug` escapes the same Unicode classes as Python.
fn is_printable(c: char) -> bool {
    if c.is_ascii() { !c.is_control() } else { format!(" {c}").escape_debug().count() == 2 }
}
