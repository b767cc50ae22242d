//! Ten thousand mixed requests through a small cache. It has a process to itself, to watch its memory.

#[path = "service/support.rs"]
mod support;

use std::collections::HashMap;
use std::sync::mpsc::channel;
use std::time::Duration;

use raddle_core::mix_bits;
use raddle_engine::{Event, Request, Service, Ticket};
use support::{model, options, request, tokens};

const REQUESTS: u64 = 10_000;
const OPEN: usize = 24;

fn mixed(index: u64) -> Request {
    let below = |salt: u64, bound: u64| mix_bits(index << 8 | salt) % bound;
    let shared = tokens(below(0, 4), [0, 0, 64, 128][below(1, 4) as usize]);
    let own = tokens(index + 9, if below(2, 8) == 0 { 56 } else { 1 + below(3, 12) as usize });
    let answer = if below(9, 25) == 0 { 150 } else { 1 + below(4, 12) as usize };
    let mut request = request([shared, own].concat(), answer, below(5, 2) as f32);
    request.prompt_logprobs = below(6, 50) == 0;
    request.top_logprobs = 2 * usize::from(below(7, 10) == 0);
    request.options.presence_penalty = (below(8, 4) == 0).then_some(0.5);
    request
}

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.trim_end_matches("kB").trim().parse().ok())
        .unwrap()
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn nothing_is_lost_or_leaked() {
    let service = Service::start(model("llama"), &options(8, 8 * 64)).unwrap();
    let (sender, events) = channel();
    // Each with the tokens that it still expects.
    let mut open: HashMap<u64, (Ticket, usize)> = HashMap::new();
    let (mut next, mut finished, mut cancelled, mut warm_kib) = (0, 0, 0, 0);
    while next < REQUESTS || !open.is_empty() {
        while next < REQUESTS && open.len() < OPEN {
            let (index, request, sender) = (next, mixed(next), sender.clone());
            let expected = request.options.max_tokens.unwrap();
            let ticket =
                service.submit(request, Box::new(move |event| _ = sender.send((index, event)))).unwrap();
            // A tenth are cancelled: half of them here, and half at their first token.
            match index % 20 {
                0 => cancelled += 1,
                _ => _ = open.insert(index, (ticket, expected)),
            }
            next += 1;
            if next == REQUESTS / 5 {
                warm_kib = resident_kib();
            }
        }
        let (index, event) = events.recv_timeout(Duration::from_secs(300)).expect("a request was lost");
        let Some((_, expected)) = open.get_mut(&index) else { continue };
        match event {
            Event::Started { .. } => {}
            Event::Token(_) if index % 20 == 10 => (_, cancelled) = (open.remove(&index), cancelled + 1),
            Event::Token(_) => *expected -= 1,
            Event::Finished(_) => {
                assert_eq!(*expected, 0, "request {index} lacks tokens");
                (_, finished) = (open.remove(&index), finished + 1);
            }
            Event::Failed(error) => panic!("request {index}: {error}"),
        }
    }

    // Commands are taken in order, so by the end of this one all cancellations have been.
    let (sender, last) = channel();
    let _ticket =
        service.submit(request(vec![1], 1, 0.0), Box::new(move |event| sender.send(event).unwrap())).unwrap();
    assert!(matches!(last.iter().last(), Some(Event::Finished(_))));
    let (stats, end_kib) = (service.stats(), resident_kib());
    println!("{stats:?}; {warm_kib} KiB after a fifth, and {end_kib} at the end");
    assert_eq!((finished, cancelled), (9000, 1000));
    assert_eq!((stats.running, stats.waiting, stats.used_pages), (0, 0, 0));
    assert!(stats.preemptions > 0 && stats.cached_tokens > 0, "the traffic is too gentle");
    assert!(end_kib < warm_kib + 2048, "memory grew from {warm_kib} to {end_kib} KiB");
}
