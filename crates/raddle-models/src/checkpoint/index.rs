//! The index of a checkpoint that is split into shards.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use crate::error::Result;
use crate::json::{Field, JsonFile};

pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";

/// Each shard's file name, with the tensors that the index in `folder` assigns to it.
pub(crate) fn read(folder: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    let file = JsonFile::read(folder.join(INDEX_FILE))?;
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (tensor, field) in file.root()?.get("weight_map").required(Field::object)?.fields() {
        let shard = field.required(Field::text)?;
        let stays_inside = Path::new(shard)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if shard.is_empty() || !stays_inside {
            return Err(field.invalid("it must name a file inside the model's folder"));
        }
        shards.entry(shard.to_owned()).or_default().push(tensor.to_owned());
    }
    Ok(shards)
}
