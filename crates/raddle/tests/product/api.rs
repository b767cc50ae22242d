use std::collections::HashSet;

use raddle::{Completion, FinishReason, GenerateOptions, Llm, Prompt};

use crate::support::{Copy, fixture, greedy, load};

fn tiny() -> Llm {
    load(&fixture("mistral"), None)
}

fn raw(text: &str) -> Prompt {
    Prompt::Raw(text.into())
}

fn assert_same(ours: &Completion, fresh: &Completion) {
    assert_eq!(ours.token_ids, fresh.token_ids);
    assert!(ours.logprobs.iter().zip(&fresh.logprobs).all(|(a, b)| (a - b).abs() < 1e-3));
}

#[test]
fn streamed_pieces_join_to_the_answer() {
    let mut llm = tiny();
    let whole = llm.generate("warp and weft", &greedy(60)).unwrap();
    let pieces: Vec<String> = llm.stream("warp and weft", &greedy(60)).unwrap().map(Result::unwrap).collect();
    assert_eq!(pieces.concat(), whole.text);
    assert_eq!(
        (whole.token_ids.len(), whole.logprobs.len(), whole.finish_reason),
        (60, 60, FinishReason::Length)
    );
}

#[test]
fn a_cached_prefix_is_reused_and_changes_nothing() {
    let (mut llm, start) = (tiny(), "the shuttle flies ".repeat(9));
    llm.generate(raw(&format!("{start}left")), &greedy(80)).unwrap();
    for (prompt, cached) in [(format!("{start}right"), 128), (start[..127].into(), 64), ("x".into(), 0)] {
        let answer = llm.generate(raw(&prompt), &greedy(20)).unwrap();
        assert_eq!(answer.cached_tokens, cached, "{prompt}");
        assert_same(&answer, &tiny().generate(raw(&prompt), &greedy(20)).unwrap());
    }
}

#[test]
fn dropped_streams_refusals_and_scoring_leave_a_sound_cache() {
    let (mut llm, fresh) = (tiny(), tiny().generate("heddle", &greedy(20)).unwrap());
    for taken in [0, 1, 5] {
        assert_eq!(llm.stream("heddle and reed", &greedy(20)).unwrap().take(taken).count(), taken);
        assert!(llm.generate(raw(&"x".repeat(llm.context())), &greedy(1)).is_err());
        assert_same(&llm.generate("heddle", &greedy(20)).unwrap(), &fresh);
    }
    llm.perplexity("something else entirely", 16).unwrap();
    assert_same(&llm.generate("heddle", &greedy(20)).unwrap(), &fresh);
}

#[test]
fn a_seed_repeats_the_draws_and_no_seed_does_not() {
    let (mut llm, mut options) = (tiny(), greedy(30));
    options.temperature = Some(1.0);
    let [a, b, c, d, e] = [Some(7), Some(7), Some(8), None, None].map(|seed| {
        options.seed = seed;
        llm.generate("bobbin", &options).unwrap().token_ids
    });
    assert_eq!(a, b);
    assert_eq!(HashSet::from([a, c, d, e]).len(), 4);
}

#[test]
fn each_filter_can_leave_only_the_likeliest_token_and_its_raw_logprob() {
    let (mut llm, likeliest) = (tiny(), tiny().generate("bobbin", &greedy(20)).unwrap());
    let filters: [fn(&mut GenerateOptions); 3] =
        [|o| o.top_k = Some(1), |o| o.top_p = Some(0.0), |o| o.min_p = Some(1.0)];
    for filter in filters {
        let mut options = greedy(20);
        options.temperature = Some(5.0);
        filter(&mut options);
        assert_same(&llm.generate("bobbin", &options).unwrap(), &likeliest);
    }
}

#[test]
fn penalties_see_the_answer_and_only_repetition_sees_the_prompt() {
    let mut llm = tiny();
    let prompt: String = (' '..='~').collect();
    let mut answer = |change: fn(&mut GenerateOptions)| {
        let mut options = greedy(60);
        change(&mut options);
        let Completion { token_ids, prompt_token_ids, .. } = llm.generate(raw(&prompt), &options).unwrap();
        (
            HashSet::<&u32>::from_iter(&token_ids).len() < 60,
            token_ids.iter().any(|id| prompt_token_ids.contains(id)),
        )
    };
    assert_eq!(answer(|_| ()), (true, true));
    assert_eq!(answer(|options| options.presence_penalty = Some(100.0)), (false, true));
    assert_eq!(answer(|options| options.frequency_penalty = Some(100.0)), (false, true));
    assert_eq!(answer(|options| options.repetition_penalty = Some(1000.0)), (false, false));
}

#[test]
fn the_models_own_defaults_apply_until_overridden() {
    let copy = Copy::of("mistral").set("generation_config.json", "do_sample", true).set(
        "generation_config.json",
        "temperature",
        9,
    );
    let (mut llm, mut options) = (load(copy.path(), None), greedy(20));
    let likeliest = llm.generate("bobbin", &options).unwrap();
    assert_same(&likeliest, &tiny().generate("bobbin", &options).unwrap());
    options.temperature = None;
    assert_ne!(llm.generate("bobbin", &options).unwrap().token_ids, likeliest.token_ids);
}

#[test]
fn any_stop_token_ends_the_answer_unless_ignored() {
    let free = tiny().generate("bobbin", &greedy(12)).unwrap();
    let stop = free.token_ids[4];
    let count = 1 + free.token_ids.iter().position(|&id| id == stop).unwrap();
    let copy = Copy::of("mistral").set("generation_config.json", "eos_token_id", [258, stop]);
    let (mut llm, mut options) = (load(copy.path(), None), greedy(12));
    assert_same(&llm.generate("bobbin", &options).unwrap(), &free);

    options.ignore_eos = false;
    let stopped = llm.generate("bobbin", &options).unwrap();
    assert_eq!(
        (&stopped.token_ids[..], stopped.finish_reason),
        (&free.token_ids[..count], FinishReason::Stop)
    );
    assert_eq!(stopped.text, llm.generate("bobbin", &greedy(count - 1)).unwrap().text);
}

#[test]
fn a_stop_string_ends_the_answer_before_it() {
    let (mut llm, mut options) = (tiny(), greedy(60));
    let free = llm.generate("bobbin", &options).unwrap().text;
    let stop: String = free.chars().skip(10).take(3).collect();
    options.stop = vec!["never said".into(), stop.clone()];
    let stopped = llm.generate("bobbin", &options).unwrap();
    assert_eq!(
        (stopped.text.as_str(), stopped.finish_reason),
        (free.split(&stop).next().unwrap(), FinishReason::Stop)
    );
}

#[test]
fn an_answer_ends_with_the_context() {
    let copy = Copy::of("mistral").set("config.json", "max_position_embeddings", 70);
    let answer = load(copy.path(), None).generate(raw("abc"), &greedy(500)).unwrap();
    assert_eq!(
        (answer.prompt_token_ids.len() + answer.token_ids.len(), answer.finish_reason),
        (70, FinishReason::Length)
    );
}

#[test]
fn a_model_can_move_to_another_thread() {
    let mut llm = tiny();
    let answer = std::thread::spawn(move || llm.generate("bobbin", &greedy(3))).join().unwrap().unwrap();
    assert_eq!(answer.token_ids.len(), 3);
}
