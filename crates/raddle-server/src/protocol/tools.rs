//! The tools that a request offers, and which of them the model may or must call.

use serde_json::{Map, Value, json};

use super::Fields;
use crate::error::Result;
use crate::grammar::Function;

const NAME_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Calling {
    Never,
    Auto,
    Required,
}

pub(super) struct Tools {
    /// As the template shows them.
    pub described: Vec<Value>,
    /// Those that may be called.
    pub functions: Vec<Function>,
    pub calling: Calling,
    pub parallel: bool,
}

impl Tools {
    pub fn read(fields: &mut Fields) -> Result<Self> {
        let parallel = fields.flag("parallel_tool_calls", true)?;
        let mut tools =
            Self { described: Vec::new(), functions: Vec::new(), calling: Calling::Auto, parallel };
        for tool in fields.objects("tools")? {
            tools.add(function_of(tool)?)?;
        }
        match fields.value("tool_choice") {
            None => {}
            Some(choice) if choice == "auto" => {}
            Some(choice) if choice == "none" => tools.calling = Calling::Never,
            Some(choice) if choice == "required" => tools.calling = Calling::Required,
            Some(choice @ Value::Object(_)) => {
                let name: String = function_of(Fields::of("tool_choice", choice)?)?.require("name")?;
                tools.functions.retain(|function| function.name == name);
                (tools.calling, tools.parallel) = (Calling::Required, false);
            }
            Some(_) => return Err(fields.error("tool_choice", "must be none, auto, required or a function")),
        }
        if tools.functions.is_empty() {
            if tools.calling == Calling::Required {
                return Err(fields.error("tool_choice", "asks for a function that `tools` does not have"));
            }
            tools.calling = Calling::Never;
        }
        Ok(tools)
    }

    fn add(&mut self, mut function: Fields) -> Result<()> {
        let strict = function.flag("strict", false)?;
        self.described.push(json!({"type": "function", "function": function.rest()}));
        let name: String = function.require("name")?;
        if !(1..=NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            return Err(function.error("name", format!("must be one line of 1 to {NAME_BYTES} bytes")));
        }
        let none = || Map::from_iter([("additionalProperties".into(), false.into())]);
        let parameters = function.take("parameters")?.unwrap_or_else(none);
        self.functions.push(Function { name, parameters, strict });
        Ok(())
    }
}

/// Chat completions nest a function's fields under `function`, and the Responses API does not.
fn function_of(mut tool: Fields) -> Result<Fields> {
    match tool.take::<String>("type")?.as_deref() {
        None | Some("function") if tool.rest().contains_key("function") => tool.object("function"),
        None | Some("function") => Ok(tool),
        Some(other) => {
            Err(tool.unsupported("type", format!("is {other:?}, but only \"function\" is supported")))
        }
    }
}

/// The schema that a `response_format` or a `text.format` asks for, if any.
pub(super) fn schema_of(mut format: Fields) -> Result<Option<Map<String, Value>>> {
    if format.rest().is_empty() {
        return Ok(None);
    }
    match format.require::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(Map::from_iter([("type".into(), "object".into())]))),
        "json_schema" if format.rest().contains_key("schema") => format.take("schema"),
        "json_schema" => format.object("json_schema")?.require("schema").map(Some),
        other => {
            Err(format.unsupported("type", format!("is {other:?}, not text, json_object or json_schema")))
        }
    }
}
