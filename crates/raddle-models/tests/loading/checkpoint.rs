use std::fs;

use half::{bf16, f16};
use raddle_core::DType;
use raddle_models::Result;
use raddle_models::checkpoint::Checkpoint;
use raddle_models::config::DenseConfig;
use serde_json::{Map, Value, json};

use crate::support::{LFS_POINTER, assert_says, files_in, fixture, folder_with};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const VALUES: [f32; 3] = [1.5, -2.0, 0.25];

/// A safetensors file of vectors, whose data starts `shift` bytes past a multiple of 8.
fn file_of(tensors: &[(&str, &str, [f32; 3])], shift: usize) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for &(name, dtype, values) in tensors {
        let start = data.len();
        for value in values {
            match dtype {
                "BF16" => data.extend(bf16::from_f32(value).to_le_bytes()),
                "F16" => data.extend(f16::from_f32(value).to_le_bytes()),
                _ => data.extend(value.to_le_bytes()),
            }
        }
        header
            .insert(name.into(), json!({"dtype": dtype, "shape": [3], "data_offsets": [start, data.len()]}));
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8) + shift, b' ');
    [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat()
}

fn index_of(weight_map: Value) -> Vec<u8> {
    json!({"weight_map": weight_map}).to_string().into_bytes()
}

/// Reads the vector `name` from a folder of `files`.
fn read(files: &[(&str, Vec<u8>)], name: &str) -> Result<Vec<f32>> {
    let folder = folder_with(files.iter().cloned());
    let tensor = Checkpoint::open(&folder)?.tensor(name, &[3])?;
    Ok(match tensor.spec().dtype() {
        DType::BF16 => tensor.to_vec::<bf16>()?.into_iter().map(f32::from).collect(),
        DType::F16 => tensor.to_vec::<f16>()?.into_iter().map(f32::from).collect(),
        _ => tensor.to_vec()?,
    })
}

#[test]
fn every_type_loads_at_every_alignment() {
    for shift in 0..4 {
        let file = file_of(&[("b", "BF16", VALUES), ("s", "F32", VALUES), ("h", "F16", VALUES)], shift);
        for name in ["b", "s", "h"] {
            assert_eq!(read(&[(SINGLE, file.clone())], name).unwrap(), VALUES, "{name} at {shift}");
        }
    }
}

#[test]
fn seeded_checkpoints_are_mapped_and_match_their_configs() {
    for name in ["llama", "llama-bias", "llama-head256", "mistral", "qwen2", "qwen3"] {
        let config = DenseConfig::load(fixture(name)).unwrap();
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        for (tensor, shape) in [
            ("model.embed_tokens.weight", [config.vocab, config.hidden]),
            ("model.layers.0.self_attn.q_proj.weight", [config.heads * config.head_size, config.hidden]),
            ("model.layers.1.self_attn.k_proj.weight", [config.kv_heads * config.head_size, config.hidden]),
            ("model.layers.1.mlp.down_proj.weight", [config.hidden, config.ffn]),
        ] {
            let tensor = checkpoint.tensor(tensor, &shape).unwrap();
            assert_eq!(Some(tensor.spec().dtype()), config.dtype, "{name}");
            assert!(tensor.mapped_bytes().is_some(), "{name}");
        }
        for (tensor, present) in [
            ("lm_head.weight", !config.tied),
            ("model.layers.0.self_attn.v_proj.bias", config.qkv_bias),
            ("model.layers.0.self_attn.o_proj.bias", config.output_bias),
            ("model.layers.0.self_attn.q_norm.weight", config.qk_norm),
            ("model.layers.0.mlp.up_proj.bias", config.mlp_bias),
        ] {
            assert_eq!(checkpoint.contains(tensor), present, "{tensor} of {name}");
        }
    }
}

#[test]
fn the_index_decides_where_a_tensor_comes_from() {
    let files = [
        (INDEX, index_of(json!({"a": "2.safetensors", "b": "1.safetensors", "c": "1.safetensors"}))),
        ("1.safetensors", file_of(&[("a", "F32", [0.0; 3]), ("b", "F32", VALUES), ("d", "F32", VALUES)], 0)),
        ("2.safetensors", file_of(&[("a", "F32", VALUES), ("b", "F32", [0.0; 3])], 0)),
        ("consolidated.safetensors", b"never opened".to_vec()),
    ];
    assert_eq!(read(&files, "a").unwrap(), VALUES);
    assert_eq!(read(&files, "b").unwrap(), VALUES);
    assert_says(read(&files, "c"), &["1.safetensors lacks the tensor `c`"]);
    assert_says(read(&files, "d"), &["index.json has no tensor `d`"]);
}

#[test]
fn a_single_file_wins_over_a_stale_index() {
    let files = [(INDEX, index_of(json!({"a": "gone"}))), (SINGLE, file_of(&[("a", "F32", VALUES)], 0))];
    assert_eq!(read(&files, "a").unwrap(), VALUES);
}

#[test]
fn a_file_cut_at_any_byte_is_named() {
    let whole = file_of(&[("a", "F32", VALUES)], 0);
    for length in 1..whole.len() {
        let result = read(&[(SINGLE, whole[..length].to_vec())], "a");
        assert_says(result, &["model.safetensors is truncated", &format!(" {length} bytes"), "download"]);
    }
}

#[test]
fn a_file_that_is_not_safetensors_is_named() {
    let too_long = [file_of(&[("a", "F32", VALUES)], 0), vec![0]].concat();
    for (contents, problem) in [
        (Vec::new(), "is empty"),
        (LFS_POINTER.into(), "git lfs pull"),
        (b"<html>Sign in to continue</html>".to_vec(), "not a valid safetensors file"),
        (file_of(&[("a", "F64", VALUES)], 0), "not a valid safetensors file"),
        (too_long, "is too long"),
    ] {
        assert_says(read(&[(SINGLE, contents)], "a"), &[SINGLE, problem]);
    }
}

#[test]
fn a_short_or_missing_shard_is_named() {
    let folder = folder_with(files_in(&fixture("llama-bias")));
    let shard = folder.path().join("model-00002-of-00003.safetensors");
    let whole = fs::read(&shard).unwrap();
    fs::write(&shard, &whole[..50_000]).unwrap();
    assert_says(Checkpoint::open(&folder), &["00002-of-00003", "50000 bytes", &whole.len().to_string()]);
    fs::remove_file(&shard).unwrap();
    assert_says(Checkpoint::open(&folder), &["model-00002-of-00003.safetensors is missing"]);
}

#[test]
fn a_bad_index_is_named() {
    for (index, problem) in [
        (b"{}".to_vec(), "`weight_map` is missing"),
        (index_of(json!({"a": 1})), "`weight_map.a` is 1"),
        (index_of(json!({"a": "../other/model.safetensors"})), "inside the model's folder"),
    ] {
        assert_says(read(&[(INDEX, index)], "a"), &[INDEX, problem]);
    }
}

#[test]
fn a_missing_misshapen_or_quantized_tensor_is_named() {
    let folder = folder_with([(SINGLE, file_of(&[("a", "F32", VALUES), ("q", "I32", VALUES)], 0))]);
    let checkpoint = Checkpoint::open(&folder).unwrap();
    assert_says(checkpoint.tensor("lm_head.weight", &[3]), &[SINGLE, "no tensor `lm_head.weight`"]);
    assert_says(checkpoint.tensor("a", &[1, 3]), &[SINGLE, "`a` has shape [3]", "implies [1, 3]"]);
    assert_says(checkpoint.tensor("q", &[3]), &[SINGLE, "`q` is stored as I32", "bf16, f16 or f32"]);
}

#[test]
fn weights_in_another_format_are_named() {
    for name in ["pytorch_model.bin", "model-q4.gguf", "other.safetensors"] {
        assert_says(read(&[(name, vec![1])], "a"), &[&format!("has {name}"), INDEX]);
    }
    assert_says(read(&[("model-00001-of-00002.safetensors", vec![1])], "a"), &[INDEX, "is missing"]);
    assert_says(read(&[("config.json", vec![1])], "a"), &["has no weights"]);
}
