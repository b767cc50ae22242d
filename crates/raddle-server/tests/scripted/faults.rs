//! Clients that leave or stall, a full queue, failures and shutdown.

use std::iter;
use std::net::TcpStream;

use raddle_engine::{Event, FinishReason, Health};
use serde_json::json;

use crate::script::{Step, device_fault};
use crate::support::{CHAT, COMPLETIONS, Reply, Served, eventually, hello, merged};

fn finished() -> Event {
    Event::Finished(FinishReason::Stop)
}

/// A plain request and a stream, both held after one token.
fn hold_two(served: &Served) -> [TcpStream; 2] {
    served.script.will([Step::Token(97), Step::Hold]);
    let connections =
        [false, true].map(|stream| served.begin(CHAT, &merged(hello(), json!({"stream": stream}))));
    eventually(|| served.script.state().held.len() == 2);
    connections
}

#[test]
fn a_client_that_leaves_cancels_its_request_though_no_token_comes() {
    let served = Served::plain();
    drop(hold_two(&served));
    eventually(|| served.script.state().live_tickets == 0);
}

#[test]
fn a_client_that_stops_reading_holds_up_neither_others_nor_a_shutdown() {
    let mut served = Served::plain();
    // Its chunks are several times what the sockets' buffers take.
    served.script.will(iter::repeat_n(Step::Token(97), 200_000));
    let _stalled = served.begin(CHAT, &merged(hello(), json!({"stream": true})));
    eventually(|| served.script.state().live_tickets == 1);
    assert_eq!(served.chat(json!({"max_tokens": 2}))["content"], "aa");
    served.signal();
    served.wait().unwrap();
}

#[test]
fn a_full_queue_gives_429_until_there_is_room() {
    let served = Served::plain();
    served.script.will([Step::Hold]);
    let large = json!({"prompt": vec!["a"; 16], "n": 128});
    let waiting = [(); 4].map(|()| served.begin(COMPLETIONS, &large));
    eventually(|| served.script.state().held.len() == 8192);
    let refusal = served.post(CHAT, &hello());
    assert_eq!(refusal.error(429)["type"], "rate_limit_error");
    assert!(refusal.head.contains("retry-after: 1\r\n"));

    served.script.will_say(&[]);
    served.script.release(finished);
    served.post(CHAT, &hello()).ok();
    for connection in waiting {
        assert_eq!(Reply::read(connection).ok()["choices"].as_array().unwrap().len(), 2048);
    }
}

#[test]
fn a_shutdown_refuses_new_requests_and_finishes_open_ones() {
    let mut served = Served::plain();
    let [plain, stream] = hold_two(&served);
    served.signal();
    eventually(|| TcpStream::connect(served.address).is_err());
    served.script.release(finished);
    assert_eq!(Reply::read(plain).ok()["choices"][0]["message"]["content"], "a");
    assert_eq!(Reply::read(stream).events().pop().unwrap()["choices"][0]["finish_reason"], "stop");
    served.wait().unwrap();
}

#[test]
fn after_a_fatal_error_open_requests_hear_of_it_and_the_server_fails() {
    let mut served = Served::plain();
    let [plain, stream] = hold_two(&served);
    served.script.state().health = Some(|| Health::Failed("the device is gone".into()));
    served.script.release(device_fault);
    assert_eq!(Reply::read(plain).error(500)["type"], "server_error");
    assert_eq!(Reply::read(stream).events().pop().unwrap()["error"]["message"], "the device is gone");
    assert!(served.wait().unwrap_err().to_string().contains("the device is gone"));
}

#[test]
fn health_follows_the_engine() {
    let served = Served::plain();
    assert_eq!(served.get("/health", "").status, 200);
    served.script.state().health = Some(|| Health::Stalled);
    served.get("/health", "").error(503);
}

#[test]
fn metrics_count_sequences() {
    let served = Served::plain();
    served.post(CHAT, &merged(hello(), json!({"n": 3}))).ok();
    let _held = hold_two(&served);
    let metrics = served.get("/metrics", "").body;
    for line in [
        "# TYPE vllm:generation_tokens_total counter",
        r#"vllm:num_requests_running{model_name="m"} 2"#,
        r#"vllm:e2e_request_latency_seconds_bucket{model_name="m",le="+Inf"} 3"#,
        r#"vllm:e2e_request_latency_seconds_count{model_name="m"} 3"#,
    ] {
        assert!(metrics.lines().any(|other| other == line), "{line} is not in\n{metrics}");
    }
}
