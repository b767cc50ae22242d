//! The launches of both operators.

mod chunked;

use raddle_core::{Arg, Config, DType, GpuInfo, Launch, Plan, Result, Source};

use super::recurrence::{Recurrence, Stream};

const HEADERS: &[Source] = &[source!("call.cuh"), source!("chunk.cuh"), source!("staged.cuh")];
const LARGEST_KEY: usize = 256;
/// Spans of fewer tokens than this, on average, would leave most of a chunk empty.
const SHORTEST_CHUNKED: usize = 8;
pub(super) const NEEDS: Option<&str> = Some("keys of up to 256 channels");

/// Where a call's sequences and states lie. See `Call` in `call.cuh`.
pub(super) struct Placement {
    pub offsets: Arg,
    /// Whether the call has them.
    pub is_packed: bool,
    /// Those that are read, and those that are written.
    pub states: [Arg; 2],
    pub has_initial_states: bool,
    /// How many there are, if `sources` and `destinations` pick them.
    pub slots: Option<usize>,
    pub decoding: usize,
    pub spans: usize,
}

pub(super) fn configs(r: &Recurrence, place: &Placement, gpu: &GpuInfo) -> Vec<Config> {
    if r.key_size() > LARGEST_KEY {
        return Vec::new();
    }
    let mut configs = chunked::configs(r, place, gpu);
    let is_short = r.batch * r.tokens < SHORTEST_CHUNKED * place.spans;
    configs.insert(if is_short { 0 } else { configs.len() }, Config::new("recurrent", &[]));
    configs
}

pub(super) fn plan(r: &Recurrence, place: &Placement, config: &Config, gpu: &GpuInfo) -> Result<Plan> {
    if config.variant == "recurrent" {
        return Ok(recurrent(r, place, place.decoding + place.spans).into());
    }
    let mut plan = Plan::default();
    plan.launches.extend((place.decoding > 0).then(|| recurrent(r, place, place.decoding)));
    chunked::plan(r, place, config, gpu, &mut plan).map(|()| plan)
}

/// The one-step form, for the first `sequences`.
fn recurrent(r: &Recurrence, place: &Placement, sequences: usize) -> Launch {
    const WARPS: usize = 4;
    let blocks = sequences * r.heads * r.value_size().div_ceil(8 * WARPS);
    let has_spans = sequences > place.decoding;
    launch(r, place, source!("recurrent.cu"), "recurrent", blocks, WARPS).args([Arg::Int(has_spans.into())])
}

/// A launch with the defines of `call.cuh`, and a `Call` as its first argument.
fn launch(
    r: &Recurrence,
    place: &Placement,
    source: Source,
    entry: &'static str,
    blocks: usize,
    warps: usize,
) -> Launch {
    let stream = |stream: Option<Stream>| {
        // An operand that the call lacks is a null pointer.
        let (name, strides, group) = stream.map_or(("", [0; 3], 1), |s| (s.name, s.strides, s.group));
        Arg::Struct([&[Arg::Operand(name)], &strides.map(Arg::Long)[..], &[Arg::Int(group)]].concat())
    };
    let strides = [r.out_offset(1, 0, 0), r.out_offset(0, 1, 0), r.value_size()];
    let mut call = Vec::from(r.streams().map(stream));
    call.push(stream(Some(Stream { name: "out", strides, ..r.values })));
    call.extend(place.states.clone());
    call.extend([place.offsets.clone(), Arg::Early("sources"), Arg::Early("destinations")]);
    call.extend([r.heads, r.tokens, place.decoding, place.spans, place.slots.unwrap_or(0)].map(Arg::Int));
    call.extend([Arg::Float(r.scale), Arg::Fault]);

    let launch = Launch::new(source, entry, [blocks, 1, 1], 32 * warps)
        .headers(HEADERS)
        .define("ELEMENT", r.dtype())
        .define("KEY_SIZE", r.key_size())
        .define("VALUE_SIZE", r.value_size())
        .define("REVERSE", r.reverse)
        .define("LOGIT_DIVISOR", usize::from(r.logit_divisor.unwrap_or(0)))
        .dependent()
        .args([Arg::Struct(call)]);
    let gates = [
        ("DECAY_TYPE", "DECAY_WIDTH", r.log_decays),
        ("VALUE_DECAY_TYPE", "VALUE_DECAY_WIDTH", r.value_log_decays),
        ("ERASE_TYPE", "ERASE_WIDTH", r.erase_gates),
        ("WRITE_TYPE", "WRITE_WIDTH", r.write_gates),
    ];
    gates.into_iter().fold(launch, |launch, (dtype, width, gate)| {
        launch
            .define(dtype, gate.map_or(DType::F32, |gate| gate.dtype))
            .define(width, gate.map_or(0, |gate| gate.width))
    })
}
