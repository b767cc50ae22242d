//! A response's output items, and the events that build them.

use serde_json::{Value, json};

use crate::error::Result;
use crate::generation::{Finish, Update, Usage};
use crate::parse::Delta;
use crate::protocol::{Events, Writer, new_id};

#[derive(Clone, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { id: String, name: String },
}

/// The output item that is being written.
struct Item {
    id: String,
    kind: Kind,
    text: String,
}

impl Item {
    fn new(kind: Kind) -> Self {
        let prefix = match kind {
            Kind::Reasoning => "rs_",
            Kind::Message => "msg_",
            Kind::Call { .. } => "fc_",
        };
        Self { id: new_id(prefix), kind, text: String::new() }
    }

    /// What its `delta` and `done` events are named after.
    fn topic(&self) -> &'static str {
        match self.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Call { .. } => "function_call_arguments",
        }
    }

    fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": self.text})),
            Kind::Message => Some(json!({"type": "output_text", "text": self.text, "annotations": []})),
            Kind::Call { .. } => None,
        }
    }

    fn json(&self, status: &str, content: Option<Value>) -> Value {
        let content = Vec::from_iter(content);
        let mut item = match &self.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Message => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call { id, name } => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": self.text})
            }
        };
        (item["id"], item["status"]) = (self.id.as_str().into(), status.into());
        item
    }
}

pub(super) struct ResponseWriter {
    response: Value,
    done: Vec<Value>,
    open: Option<Item>,
    status: &'static str,
    events_sent: usize,
}

impl ResponseWriter {
    pub fn new(response: Value) -> Self {
        Self { response, done: Vec::new(), open: None, status: "completed", events_sent: 0 }
    }

    fn send(&mut self, name: &str, mut event: Value, stream: &mut Events) {
        let name = format!("response.{name}");
        (event["type"], event["sequence_number"]) = (name.as_str().into(), self.events_sent.into());
        self.events_sent += 1;
        stream.named(&name, &event);
    }

    fn send_about(&mut self, item: &Item, name: &str, mut event: Value, stream: &mut Events) {
        (event["item_id"], event["output_index"]) = (item.id.as_str().into(), self.done.len().into());
        if !matches!(item.kind, Kind::Call { .. }) {
            event["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        self.send(name, event, stream);
    }

    fn begin(&mut self, stream: &mut Events) {
        if self.events_sent == 0 {
            for name in ["created", "in_progress"] {
                self.send(name, json!({"response": self.response}), stream);
            }
        }
    }

    fn open_item(&mut self, kind: Kind, stream: &mut Events) {
        if self.open.as_ref().is_some_and(|item| item.kind == kind) {
            return;
        }
        self.close_item("completed", stream);
        let item = Item::new(kind);
        let added = json!({"output_index": self.done.len(), "item": item.json("in_progress", None)});
        self.send("output_item.added", added, stream);
        if let Some(part) = item.part() {
            self.send_about(&item, "content_part.added", json!({"part": part}), stream);
        }
        self.open = Some(item);
    }

    fn extend_item(&mut self, text: &str, stream: &mut Events) {
        let Some(mut item) = self.open.take() else { return };
        item.text += text;
        self.send_about(&item, &format!("{}.delta", item.topic()), json!({"delta": text}), stream);
        self.open = Some(item);
    }

    fn close_item(&mut self, status: &str, stream: &mut Events) {
        let Some(item) = self.open.take() else { return };
        let whole = match &item.kind {
            Kind::Call { name, .. } => json!({"name": name, "arguments": item.text}),
            _ => json!({"text": item.text}),
        };
        self.send_about(&item, &format!("{}.done", item.topic()), whole, stream);
        if let Some(part) = item.part() {
            self.send_about(&item, "content_part.done", json!({"part": part}), stream);
        }
        let item = item.json(status, item.part());
        self.send("output_item.done", json!({"output_index": self.done.len(), "item": item}), stream);
        self.done.push(item);
    }

    fn final_response(&self) -> Value {
        let mut response = self.response.clone();
        (response["status"], response["output"]) = (self.status.into(), self.done.clone().into());
        response
    }
}

impl Writer for ResponseWriter {
    fn update(&mut self, update: Update, _: Usage, stream: &mut Events) -> Result<()> {
        self.begin(stream);
        for delta in update.deltas {
            let (kind, text) = match delta {
                Delta::Reasoning(text) => (Some(Kind::Reasoning), Some(text)),
                Delta::Content(text) => (Some(Kind::Message), Some(text)),
                Delta::Call { id, name } => (Some(Kind::Call { id, name }), None),
                Delta::Arguments(text) => (None, Some(text)),
            };
            if let Some(kind) = kind {
                self.open_item(kind, stream);
            }
            if let Some(text) = text {
                self.extend_item(&text, stream);
            }
        }
        if update.finish == Some(Finish::Length) {
            self.status = "incomplete";
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        if update.finish.is_some() {
            if self.open.is_none() {
                self.open_item(Kind::Message, stream);
            }
            self.close_item(self.status, stream);
        }
        Ok(())
    }

    fn end(&mut self, outcome: Result<Usage>, stream: &mut Events) {
        self.begin(stream);
        let response = match outcome {
            Ok(usage) => self.whole(usage),
            Err(error) => {
                self.close_item("incomplete", stream);
                self.status = "failed";
                self.response["error"] = json!({"code": "server_error", "message": error.message});
                self.final_response()
            }
        };
        self.send(self.status, json!({"response": response}), stream);
    }

    fn whole(&mut self, Usage { prompt, cached, completion, reasoning }: Usage) -> Value {
        let mut response = self.final_response();
        response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + completion,
        });
        response
    }
}
