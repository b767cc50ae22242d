//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

use super::repr;

pub(super) fn tojson(value: &Value, positional: &[Value], keywords: Kwargs) -> Result<String, Error> {
    let (ensure_ascii, indent, separators, sort_keys) = from_args(positional)?;
    let argument = |name, positional: Option<Value>| {
        let given = keywords.get::<Option<Value>>(name)?.or(positional);
        Ok::<_, Error>(given.filter(|value| !value.is_none()))
    };
    let indent = argument("indent", indent)?.map(indentation).transpose()?;
    let (comma, colon) = match argument("separators", separators)? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = argument("ensure_ascii", ensure_ascii)?.is_some_and(|flag| flag.is_true());
    let sort_keys = argument("sort_keys", sort_keys)?.is_some_and(|flag| flag.is_true());
    keywords.assert_all_used()?;
    Style { indent, comma, colon, ensure_ascii, sort_keys }.dump(value, 0)
}

fn indentation(indent: Value) -> Result<String, Error> {
    match indent.as_str() {
        Some(text) => Ok(text.into()),
        None => Ok(" ".repeat(u8::try_from(indent)?.into())),
    }
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let inner = |value: &Value| self.dump(value, depth + 1);
        Ok(match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => repr::to_str(value)?.replace("inf", "Infinity").replace("nan", "NaN"),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items: Vec<_> = value.try_iter()?.map(|item| inner(&item)).collect::<Result<_, _>>()?;
                format!("[{}]", self.join(&items, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let name = key.as_str().map_or_else(|| inner(key), |name| Ok(name.into()))?;
                    Ok(self.string(&name) + &self.colon + &inner(&value.get_item(key)?)?)
                };
                let entries: Vec<_> = keys.iter().map(entry).collect::<Result<_, Error>>()?;
                format!("{{{}}}", self.join(&entries, depth))
            }
            kind => {
                let detail = format!("tojson was given a value that is {kind}");
                return Err(Error::new(ErrorKind::InvalidOperation, detail));
            }
        })
    }

    /// What goes between the brackets of a container at `depth`.
    fn join(&self, items: &[String], depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.comma);
        };
        let (outer, inner) = (indent.repeat(depth), indent.repeat(depth + 1));
        format!("\n{inner}{}\n{outer}", items.join(&format!("{}\n{inner}", self.comma)))
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let mut ascii = String::new();
        for unit in json.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..=b'~') => ascii.push(byte.into()),
                _ => ascii += &format!("\\u{unit:04x}"),
            }
        }
        ascii
    }
}
