//! An engine that says what it is told to, in the tokens that it is told to.

use std::collections::{BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{env, fs};

use raddle_engine::text::Tokenizer;
use raddle_engine::{Error, Event, FinishReason, Health, Request, ScoredToken, Stats};
use raddle_server::{Backend, Parsers, ServedModel, Sink};
use serde_json::{Map, json};
use tempfile::TempDir;

pub const END: u32 = 256;
/// The tokens after the bytes. The last two are special in Mistral's vocabulary too.
const SPECIAL: [&str; 3] = ["<|end|>", "[TOOL_CALLS]", "[ARGS]"];
/// Ids between the tokenizer's last and this have no token.
pub const VOCAB: u32 = 4096;

#[derive(Clone)]
pub enum Step {
    Token(u32),
    Fail,
    /// Waits for [`Script::release`].
    Hold,
}

/// A request as the engine got it.
pub struct Seen {
    pub prompt: Vec<u32>,
    pub seed: Option<u64>,
}

#[derive(Default)]
pub struct State {
    /// One for each coming request. The last one repeats.
    pub answers: VecDeque<Vec<Step>>,
    pub seen: Vec<Seen>,
    pub held: Vec<Sink>,
    pub live_tickets: usize,
    pub health: Option<fn() -> Health>,
}

#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<State>>);

impl Script {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn will(&self, steps: impl IntoIterator<Item = Step>) {
        self.state().answers = [steps.into_iter().collect()].into();
    }

    pub fn will_say(&self, tokens: &[u32]) {
        self.will(tokens.iter().chain(&[END]).copied().map(Step::Token));
    }

    /// Ends every held request with this event.
    pub fn release(&self, event: fn() -> Event) {
        std::mem::take(&mut self.state().held).into_iter().for_each(|mut sink| sink(event()));
    }

    /// The latest prompt. The vocabulary has no merges, so its tokens are its bytes.
    pub fn prompt(&self) -> String {
        let bytes =
            self.state().seen.last().unwrap().prompt.iter().filter_map(|&id| id.try_into().ok()).collect();
        String::from_utf8(bytes).unwrap()
    }
}

pub fn device_fault() -> Event {
    Event::Failed(Error::Request("the device is gone".into()))
}

struct Ticket(Script);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.state().live_tickets -= 1;
    }
}

impl Backend for Script {
    fn context(&self) -> usize {
        1 << 20
    }

    fn vocab(&self) -> usize {
        VOCAB as usize
    }

    fn submit(&self, request: Request, mut sink: Sink) -> raddle_engine::Result<Box<dyn Send>> {
        let mut state = self.state();
        state.seen.push(Seen { prompt: request.prompt.clone(), seed: request.options.seed });
        state.live_tickets += 1;
        let steps =
            if state.answers.len() > 1 { state.answers.pop_front() } else { state.answers.front().cloned() };
        match play(request, steps.unwrap_or_default(), &mut sink) {
            Some(last) => sink(last),
            None => state.held.push(sink),
        }
        Ok(Box::new(Ticket(self.clone())))
    }

    fn stats(&self) -> Stats {
        Stats { running: self.state().live_tickets, ..Stats::default() }
    }

    fn health(&self) -> Health {
        self.state().health.map_or(Health::Working, |health| health())
    }
}

/// The last event, unless the script holds the request. A token that the grammar forbids fails it.
fn play(mut request: Request, steps: Vec<Step>, sink: &mut Sink) -> Option<Event> {
    sink(Event::Started { cached_tokens: 0, prompt: Vec::new() });
    for step in steps.into_iter().take(request.options.max_tokens.unwrap_or(usize::MAX)) {
        let id = match step {
            Step::Token(id) => id,
            Step::Fail => return Some(device_fault()),
            Step::Hold => return None,
        };
        if let Some(constraint) = &mut request.constraint {
            let mut mask = [0; VOCAB as usize / 32];
            constraint.allow(&mut mask).unwrap();
            if mask[id as usize / 32] >> (id % 32) & 1 == 0 {
                return Some(Event::Failed(Error::Request(format!("the grammar forbids token {id}"))));
            }
            constraint.accept(id).unwrap();
        }
        sink(Event::Token(ScoredToken { id, logprob: -1.0, top: Vec::new() }));
        if request.stop_tokens.contains(&id) {
            return Some(Event::Finished(FinishReason::Stop));
        }
    }
    Some(Event::Finished(FinishReason::Length))
}

/// A token for each byte, and for both sides of every cut through some texts.
pub struct Vocabulary(Vec<Vec<u8>>);

impl Vocabulary {
    pub fn cutting(texts: &[&str]) -> Self {
        let cuts = texts.iter().flat_map(|text| (0..text.len()).map(|at| text.as_bytes().split_at(at)));
        let sides: BTreeSet<_> =
            cuts.flat_map(|(head, tail)| [head, tail]).filter(|side| side.len() > 1).collect();
        let special = SPECIAL.map(str::as_bytes);
        let words = special.into_iter().chain(sides.into_iter().filter(|side| !special.contains(side)));
        Self((0..=u8::MAX).map(|byte| vec![byte]).chain(words.map(Vec::from)).collect())
    }

    pub fn id(&self, piece: impl AsRef<[u8]>) -> u32 {
        self.0.iter().position(|word| word == piece.as_ref()).unwrap() as u32
    }

    /// The text as one token, as two that meet at each of its bytes, and as a token for each byte.
    pub fn splits(&self, text: &str) -> Vec<Vec<u32>> {
        let pairs = (1..text.len()).map(|at| text.as_bytes().split_at(at));
        let pairs = pairs.map(|(head, tail)| vec![self.id(head), self.id(tail)]);
        pairs.chain([vec![self.id(text)], bytes(text)]).collect()
    }

    pub fn tokenizer(&self, template: &str) -> Tokenizer {
        let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
        let mut letters: Vec<_> = (0..=u8::MAX).map(char::from).collect();
        for (byte, letter) in (0..=u8::MAX).filter(|byte| !is_visible(byte)).zip('\u{100}'..) {
            letters[usize::from(byte)] = letter;
        }
        let spell = |word: &Vec<u8>| word.iter().map(|&byte| letters[usize::from(byte)]).collect();
        let vocab: Map<_, _> = self.0.iter().enumerate().map(|(id, word)| (spell(word), id.into())).collect();
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
        let pipeline = json!({"added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model});
        let config =
            json!({"eos_token": SPECIAL[0], "extra_special_tokens": SPECIAL[1..], "chat_template": template});
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("tokenizer.json"), pipeline.to_string()).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
        Tokenizer::load(folder.path()).unwrap()
    }
}

pub fn bytes(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}

/// A family's own template, as the `trl` package ships it.
pub fn template(name: &str) -> String {
    let folder: PathBuf = env::var_os("RADDLE_TRL_TEMPLATES")
        .expect("RADDLE_TRL_TEMPLATES is not set; run scripts/test, which fetches the templates and sets it")
        .into();
    fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap()
}

/// The model `m`, with the parsers that its template teaches.
pub fn model(script: &Script, tokenizer: Tokenizer) -> ServedModel {
    let parsers = Parsers::of(&tokenizer);
    ServedModel::new(vec!["m".into()], Box::new(script.clone()), tokenizer, &[], parsers)
}
