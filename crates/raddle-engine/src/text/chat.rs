use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A conversation, with everything else that a chat template reads.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// The turns so far, oldest first.
    pub messages: Vec<Message>,
    /// JSON schemas of the tools that the model may call, in OpenAI's form.
    pub tools: Vec<Value>,
    /// Further template variables, such as Qwen3's `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether the prompt ends by opening the assistant's turn. True unless changed.
    pub add_generation_prompt: bool,
}

impl Chat {
    /// A conversation for the assistant to answer.
    pub fn new(messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            tools: Vec::new(),
            variables: Map::new(),
            add_generation_prompt: true,
        }
    }

    /// Offers the model these tools.
    #[must_use]
    pub fn with_tools(mut self, tools: impl IntoIterator<Item = Value>) -> Self {
        self.tools = tools.into_iter().collect();
        self
    }

    /// Sets a template variable.
    #[must_use]
    pub fn with_variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }
}

/// One turn of a conversation: a JSON object with a `role`.
///
/// The template sees its other fields exactly as given, because templates tell an absent `content`
/// from a null one, and print objects in the order of their keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    role: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

impl Message {
    /// A turn in any role. `content` is text, null, or a list of parts.
    pub fn new(role: impl Into<String>, content: impl Into<Value>) -> Self {
        Self { role: role.into(), fields: Map::new() }.with("content", content)
    }

    /// Instructions that frame the conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new("system", text.into())
    }

    /// What the user said.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new("user", text.into())
    }

    /// What the model answered.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new("assistant", text.into())
    }

    /// Sets a field other than the role, such as `tool_calls` or `tool_call_id`.
    #[must_use]
    pub fn with(mut self, field: impl Into<String>, value: impl Into<Value>) -> Self {
        self.fields.insert(field.into(), value.into());
        self
    }

    /// Who speaks: `system`, `user`, `assistant`, `tool`, or a role of the model's own.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// The content, if it is plain text.
    pub fn text(&self) -> Option<&str> {
        self.get("content")?.as_str()
    }

    /// A field other than the role.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.fields.get(field)
    }
}
