//! The options that every generating route shares.

use std::collections::BTreeMap;

use raddle_engine::{GenerateOptions, Request};
use serde::Deserialize;

use super::Fields;
use crate::error::Result;
use crate::generation::Job;
use crate::grammar::Grammar;
use crate::{ServedModel, limits};

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// A job with one choice and no prompt yet.
pub(super) fn read(model: &ServedModel, fields: &mut Fields) -> Result<Job> {
    let options = read_options(fields)?;
    let mut stop_tokens = token_ids(model, fields, "stop_token_ids")?.unwrap_or_default();
    stop_tokens.sort_unstable();
    stop_tokens.dedup();
    if !options.ignore_eos {
        stop_tokens.extend(&model.stop_tokens);
    }
    let shown =
        if fields.flag("skip_special_tokens", true)? { &model.markers } else { &model.special_tokens };
    let logit_bias = read_logit_bias(model, fields)?;
    Ok(Job { choices: 1, options, stop_tokens, logit_bias, shown: shown.clone(), ..Job::default() })
}

fn read_options(fields: &mut Fields) -> Result<GenerateOptions> {
    type Place = fn(&mut GenerateOptions) -> &mut Option<f32>;
    let numbers: [(&str, Place); 6] = [
        ("temperature", |options| &mut options.temperature),
        ("top_p", |options| &mut options.top_p),
        ("min_p", |options| &mut options.min_p),
        ("repetition_penalty", |options| &mut options.repetition_penalty),
        ("presence_penalty", |options| &mut options.presence_penalty),
        ("frequency_penalty", |options| &mut options.frequency_penalty),
    ];
    let mut options = GenerateOptions::default();
    for (name, place) in numbers {
        *place(&mut options) = fields.take(name)?;
        options.validate().map_err(|cause| fields.error(name, format!("is out of range: {cause}")))?;
    }
    options.top_k = match fields.take::<i64>("top_k")? {
        Some(..-1) => return Err(fields.error("top_k", "must be positive, or 0 or -1 to keep every token")),
        top_k => top_k.map(|top_k| top_k.max(0) as usize),
    };
    // vLLM's clients send -1 for no seed.
    options.seed = fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    options.ignore_eos = fields.flag("ignore_eos", false)?;
    options.stop = match fields.take("stop")? {
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Many(stops)) => stops,
        None => Vec::new(),
    };
    let (count, bytes) = (limits::STOP_STRINGS, limits::STOP_BYTES);
    if options.stop.len() > count || options.stop.iter().any(|stop| !(1..=bytes).contains(&stop.len())) {
        return Err(
            fields.error("stop", format!("takes at most {count} strings, of 1 to {bytes} bytes each"))
        );
    }
    Ok(options)
}

fn read_logit_bias(model: &ServedModel, fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    check_token_ids(model, fields, "logit_bias", biases.keys())?;
    if let Some(bias) = biases.values().find(|bias| bias.abs() > 100.0) {
        return Err(
            fields.error("logit_bias", format!("has the bias {bias}, but each must be from -100 to 100"))
        );
    }
    Ok(biases.into_iter().collect())
}

pub(super) fn token_ids(model: &ServedModel, fields: &mut Fields, name: &str) -> Result<Option<Vec<u32>>> {
    let ids: Option<Vec<u32>> = fields.take(name)?;
    check_token_ids(model, fields, name, ids.iter().flatten())?;
    Ok(ids)
}

pub(super) fn check_token_ids<'a>(
    model: &ServedModel,
    fields: &Fields,
    name: &str,
    mut ids: impl Iterator<Item = &'a u32>,
) -> Result<()> {
    let vocab = model.backend.vocab();
    match ids.find(|&&id| id as usize >= vocab) {
        Some(id) => {
            Err(fields.error(name, format!("has the token id {id}, but the model has {vocab} tokens")))
        }
        None => Ok(()),
    }
}

/// `n`
pub(super) fn choices(fields: &mut Fields) -> Result<usize> {
    let choices = fields.take("n")?.unwrap_or(1);
    if !(1..=limits::CHOICES).contains(&choices) {
        return Err(fields.error("n", format!("is {choices}, but must be from 1 to {}", limits::CHOICES)));
    }
    Ok(choices)
}

/// A count of alternatives to report at each place.
pub(super) fn alternatives(fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    let most = Request::MOST_TOP_LOGPROBS;
    match fields.take(name)? {
        Some(count) if count > most => {
            Err(fields.error(name, format!("is {count}, but the limit is {most}")))
        }
        count => Ok(count),
    }
}

/// A limit on the answer, which cannot be empty.
pub(super) fn token_limit(fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    match fields.take(name)? {
        Some(0) => Err(fields.error(name, "must be at least 1")),
        limit => Ok(limit),
    }
}

/// Gives the job its grammar, if it has one.
pub(super) fn constrain(job: &mut Job, fields: &Fields, grammar: Option<Grammar>) -> Result<()> {
    if grammar.is_some() && job.options.ignore_eos {
        return Err(
            fields.error("ignore_eos", "cannot go with a format or a call to enforce, which must end")
        );
    }
    job.grammar = grammar;
    Ok(())
}
