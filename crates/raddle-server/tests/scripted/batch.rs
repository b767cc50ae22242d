//! Order, bad lines and resuming.

use std::fs;
use std::path::PathBuf;

use raddle_engine::Health;
use raddle_engine::text::Tokenizer;
use raddle_server::Error;
use raddle_server::batch::{Batch, Order, Summary};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::script::{self, Script, Step, bytes};

struct Job {
    script: Script,
    input: PathBuf,
    output: PathBuf,
    folder: TempDir,
}

impl Job {
    fn new(text: impl AsRef<[u8]>) -> Self {
        let (folder, script) = (TempDir::new().unwrap(), Script::default());
        let (input, output) = (folder.path().join("in.jsonl"), folder.path().join("out.jsonl"));
        fs::write(&input, text).unwrap();
        script.will_say(&bytes("ok"));
        Self { script, input, output, folder }
    }

    fn run(&self, order: Order) -> Result<Summary, Error> {
        let model = script::model(&self.script, Tokenizer::of_bytes().unwrap());
        Batch::open(&self.input, &self.output)?.run(model, order, 4, |_| {})
    }

    fn records(&self) -> Vec<Value> {
        fs::read_to_string(&self.output).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    /// The sorted ids of the records that are answers.
    fn answered(&self) -> Vec<String> {
        let answers = self.records().into_iter().filter(|record| record["response"]["status_code"] == 200);
        let mut ids = Vec::from_iter(answers.map(|record| record["custom_id"].as_str().unwrap().to_owned()));
        ids.sort();
        ids
    }

    fn failure(&self) -> String {
        self.run(Order::Prefix).unwrap_err().to_string()
    }
}

fn line(id: &str, prompt: &str) -> String {
    format!(
        "{}\n",
        json!({"custom_id": id, "method": "POST", "url": "/v1/completions", "body": {"prompt": prompt}})
    )
}

fn abc() -> String {
    ["a", "b", "c"].map(|id| line(id, id)).concat()
}

#[test]
fn lines_run_in_the_order_of_their_tokens() {
    // Prefixes nest, and part on both sides of every size of window.
    let prompt = |index: usize| {
        format!("{}{}{}", "x".repeat(index * 37 % 200), index % 3, "y".repeat(index * 11 % 90))
    };
    let prompts = Vec::from_iter((0..300).map(prompt));
    let text =
        String::from_iter(prompts.iter().enumerate().map(|(id, prompt)| line(&id.to_string(), prompt)));
    let mut expected = Vec::from_iter(prompts.iter().map(|prompt| bytes(prompt)));
    for order in [Order::Arrival, Order::Prefix] {
        let job = Job::new(&text);
        assert_eq!(job.run(order).unwrap().answered, 300);
        assert!(job.script.state().seen.iter().map(|seen| &seen.prompt).eq(&expected), "{order:?}");
        assert_eq!(fs::read_dir(job.folder.path()).unwrap().count(), 2, "a scratch file is left");
        expected.sort();
    }
}

#[test]
fn every_route_runs() {
    let chat = json!({"custom_id": "a", "url": "/v1/chat/completions",
        "body": {"model": "m", "messages": [{"role": "user", "content": "a"}]}});
    let response = json!({"custom_id": "b", "url": "/v1/responses", "body": {"input": "b"}});
    let job = Job::new(format!("{chat}\n{response}\n{}", line("c", "c")));
    job.run(Order::Arrival).unwrap();
    let places = ["/choices/0/message/content", "/output/0/content/0/text", "/choices/0/text"];
    for (id, place) in ["a", "b", "c"].into_iter().zip(places) {
        let record = job.records().into_iter().find(|record| record["custom_id"] == id).unwrap();
        assert_eq!(record["response"]["body"].pointer(place).unwrap(), "ok");
    }
}

#[test]
fn a_bad_line_gets_a_record_with_its_number_and_the_rest_run() {
    let lines = [
        line("a", "a").into_bytes(),
        b"\n{\"custom_id\": \n\xFF\n{}\n".to_vec(),
        line("a", "again").into_bytes(),
        line("url", "a").replace("completions", "embeddings").into_bytes(),
        line("stream", "a").replace("\"prompt\"", "\"stream\":true,\"prompt\"").into_bytes(),
        line("long", &"a".repeat(16 << 20)).into_bytes(),
        line("fails", "b").into_bytes(),
        line("z", "c").into_bytes(),
    ];
    let job = Job::new(lines.concat());
    job.script.state().answers = [vec![], vec![Step::Fail], vec![]].into();
    let summary = job.run(Order::Prefix).unwrap();
    assert_eq!((summary.lines, summary.answered, summary.failed), (10, 2, 8));
    assert_eq!(job.answered(), ["a", "z"]);
    let errors = job.records().into_iter().filter(|record| record["response"].is_null());
    assert_eq!(
        Value::from_iter(errors.map(|record| json!([
            record["error"]["line"],
            record["custom_id"],
            record["error"]["param"]
        ]))),
        json!([
            [3, null, null],
            [4, null, null],
            [5, null, "custom_id"],
            [6, null, "custom_id"],
            [7, "url", "url"],
            [8, "stream", "stream"],
            [9, null, null],
            [10, "fails", null],
        ])
    );

    let again = job.run(Order::Prefix).unwrap();
    assert_eq!((again.resumed, again.answered, again.failed), (2, 1, 7));
    assert_eq!(job.records().len(), 10);
}

#[test]
fn a_file_from_windows_is_the_same_job() {
    let job = Job::new(format!("\u{feff}{}", abc().replace('\n', "\r\n \r\n").trim_end()));
    assert_eq!(job.run(Order::Prefix).unwrap().lines, 3);
    assert_eq!(job.answered(), ["a", "b", "c"]);
    fs::write(&job.input, abc()).unwrap();
    assert_eq!(job.run(Order::Prefix).unwrap().resumed, 3);
}

#[test]
fn a_job_resumes_wherever_its_output_was_cut() {
    let job = Job::new(abc());
    job.run(Order::Prefix).unwrap();
    let whole = fs::read(&job.output).unwrap();
    let record = whole.len() / 3;
    for length in [0, 1, 30, record - 2, record - 1, record, record + 1, 2 * record + 100, whole.len()] {
        fs::write(&job.output, &whole[..length]).unwrap();
        let summary = job.run(Order::Prefix).unwrap();
        let kept = (length + 1) / record;
        assert_eq!((summary.resumed, summary.answered), (kept, 3 - kept), "cut at {length}");
        assert_eq!(job.answered(), ["a", "b", "c"]);
        assert!(fs::read(&job.output).unwrap().starts_with(&whole[..kept * record]));
    }
}

#[test]
fn an_output_of_other_work_is_left_alone() {
    let job = Job::new(abc());
    for text in [abc(), "notes".into()] {
        fs::write(&job.output, &text).unwrap();
        assert!(job.failure().contains("something other than"));
        assert_eq!(fs::read_to_string(&job.output).unwrap(), text);
    }
    fs::remove_file(&job.output).unwrap();
    job.run(Order::Prefix).unwrap();
    fs::write(&job.input, line("b", "another prompt")).unwrap();
    assert!(job.failure().contains("another request than line 1"));
    assert_eq!(job.answered(), ["a", "b", "c"]);

    let _first = Batch::open(&job.input, &job.output).unwrap();
    assert!(job.failure().contains("another run"));
}

#[test]
fn a_fatal_error_ends_the_job_and_blames_no_line() {
    let job = Job::new(abc());
    job.script.will([Step::Fail]);
    job.script.state().health = Some(|| Health::Failed("the device is gone".into()));
    assert!(job.failure().contains("the device is gone"));
    assert!(job.records().is_empty());
}
