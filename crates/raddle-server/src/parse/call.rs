//! Reads one tool call, and gives out its arguments before they are whole.

use serde_json::{Map, Value};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// Follows the brackets and strings of JSON text.
#[derive(Clone, Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    fn push(&mut self, letter: char) {
        match letter {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

/// What a character adds to a call.
#[derive(Default)]
pub(super) struct Progress {
    /// The function, once that is certain.
    pub name: Option<String>,
    pub arguments: String,
    pub ended: bool,
}

#[derive(Clone)]
enum Stage {
    /// The object's text so far.
    Head(String),
    /// The arguments end when the nesting is back at this depth.
    Arguments {
        outside: usize,
    },
    Tail,
}

/// Takes a JSON object, from its opening brace on.
#[derive(Clone)]
pub(super) struct CallReader {
    nesting: Nesting,
    stage: Stage,
}

impl CallReader {
    /// For `{"name": ..., "arguments": ...}`.
    pub fn of_call() -> Self {
        Self { nesting: Nesting::default(), stage: Stage::Head(String::new()) }
    }

    /// For the arguments alone.
    pub fn of_arguments() -> Self {
        Self { nesting: Nesting::default(), stage: Stage::Arguments { outside: 0 } }
    }

    /// Whether this starts a tag, which shows that the model has left brackets open.
    pub fn is_cut_short_by(&self, letter: char) -> bool {
        letter == '<' && !self.nesting.in_string
    }

    pub fn push(&mut self, letter: char, is_tool: impl Fn(&str) -> bool) -> Progress {
        self.nesting.push(letter);
        let Nesting { depth, in_string, .. } = self.nesting;
        let mut progress = Progress { ended: depth == 0, ..Progress::default() };
        match &mut self.stage {
            Stage::Head(text) => {
                text.push(letter);
                if letter == '{' && depth == 2 && !in_string {
                    progress.name = name_before_arguments(text).filter(|name| is_tool(name));
                    if progress.name.is_some() {
                        progress.arguments.push(letter);
                        self.stage = Stage::Arguments { outside: 1 };
                    }
                } else if progress.ended
                    && let Some((name, arguments)) = whole_call(text).filter(|(name, _)| is_tool(name))
                {
                    (progress.name, progress.arguments) = (Some(name), arguments);
                }
            }
            Stage::Arguments { outside } => {
                progress.arguments.push(letter);
                if depth == *outside {
                    self.stage = Stage::Tail;
                }
            }
            Stage::Tail => {}
        }
        progress
    }
}

/// The name, if `head` ends with the brace that opens the arguments.
fn name_before_arguments(head: &str) -> Option<String> {
    let object: Map<String, Value> = serde_json::from_str(&format!("{head}}}}}")).ok()?;
    let last_key = object.keys().next_back()?;
    ARGUMENT_KEYS.contains(&last_key.as_str()).then_some(object.get("name")?.as_str()?.into())
}

/// A call whose name comes last, or whose arguments are absent or a string.
fn whole_call(text: &str) -> Option<(String, String)> {
    let object: Map<String, Value> = serde_json::from_str(text).ok()?;
    let arguments = match ARGUMENT_KEYS.iter().find_map(|&key| object.get(key)) {
        None if object.len() > 1 => return None,
        None | Some(Value::Null) => "{}".into(),
        Some(Value::String(arguments)) => arguments.clone(),
        Some(arguments) => arguments.to_string(),
    };
    Some((object.get("name")?.as_str()?.into(), arguments))
}
