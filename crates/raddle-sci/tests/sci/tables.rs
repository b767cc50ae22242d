//! Seeded sequences of calls leave each table as they leave a plain map.

use std::collections::{BTreeMap, BTreeSet};

use raddle_core::{DType, Device, Element, Error, mix_bits};
use raddle_sci::tables::{Counter, HashMap, HashSet, MultiMap};

use crate::support::{devices, read, row};

/// Keys that are spread, consecutive, a power of two apart, nearly all equal, extreme, or none.
fn batch(step: u64, most: u64) -> Vec<u64> {
    let key = |index: u64| {
        let draw = mix_bits(step << 32 | index);
        match mix_bits(!step) % 5 {
            0 => mix_bits(draw % (3 * most)),
            1 => draw % most,
            2 => (draw % 64) << 26,
            3 => draw % 3,
            _ => [0, u64::MAX, 1, 2, u64::MAX - 1, 1 << 63, 1 << 31][draw as usize % 7],
        }
    };
    (0..if step == 7 { 0 } else { mix_bits(step) % most }).map(key).collect()
}

fn agree<K: Element + Ord + std::fmt::Debug, V: Element + Ord + Default + std::fmt::Debug>(
    device: &Device,
    key: fn(u64) -> K,
    value: fn(u64) -> V,
) {
    let (steps, most) = if *device == Device::Cpu { (200, 3000) } else { (18, 300) };
    let mut map = HashMap::new(device, 0, K::DTYPE, V::DTYPE).unwrap();
    let mut multi = MultiMap::new(device, 5, K::DTYPE, V::DTYPE).unwrap();
    let (mut set, mut counter) =
        (HashSet::new(device, 1, K::DTYPE).unwrap(), Counter::new(device, 50, K::DTYPE).unwrap());
    let mut plain = BTreeMap::<K, Vec<V>>::new();
    for step in 0..steps {
        let keys = Vec::from_iter(batch(step, most).into_iter().map(key));
        let values = Vec::from_iter((0..keys.len() as u64).map(|index| value(mix_bits(step ^ index << 8))));
        let (on_device, values_on_device) = (row(device, &keys), row(device, &values));
        if step % 3 == 2 {
            let gone = Vec::from_iter(keys.iter().filter_map(|key| plain.remove(key)));
            let removed = [map.remove(&on_device), set.remove(&on_device), counter.remove(&on_device)];
            assert_eq!(removed.map(Result::unwrap), [gone.len(); 3]);
            assert_eq!(multi.remove(&on_device).unwrap(), gone.concat().len());
        } else {
            keys.iter().zip(&values).for_each(|(&key, &value)| plain.entry(key).or_default().push(value));
            map.insert(&on_device, &values_on_device).unwrap();
            multi.insert(&on_device, &values_on_device).unwrap();
            set.insert(&on_device).unwrap();
            counter.insert(&on_device, None).unwrap();
        }
        assert_eq!([map.len(), set.len(), counter.len()], [plain.len(); 3], "step {step} on {device}");
        assert_eq!(multi.len(), plain.values().map(Vec::len).sum::<usize>());

        let asked = BTreeSet::from_iter(batch(step + 1, most).into_iter().chain(batch(step, 40)).map(key));
        let lists = Vec::from_iter(asked.iter().map(|key| plain.get(key).cloned().unwrap_or_default()));
        let asked = row(device, &Vec::from_iter(asked));
        let (last, found) = map.get(&asked).unwrap();
        assert_eq!(
            read::<V>(&last),
            Vec::from_iter(lists.iter().map(|list| list.last().copied().unwrap_or_default()))
        );
        assert_eq!(read::<u8>(&found), Vec::from_iter(lists.iter().map(|list| u8::from(!list.is_empty()))));
        assert_eq!(read::<u8>(&set.contains(&asked).unwrap()), read::<u8>(&found));
        assert_eq!(
            read::<i64>(&counter.get(&asked).unwrap().0),
            Vec::from_iter(lists.iter().map(|list| list.len() as i64))
        );
        let (all, offsets) = multi.get(&asked).unwrap();
        let all = read::<V>(&all);
        for (ends, mut list) in read::<i64>(&offsets).windows(2).zip(lists) {
            let mut got = all[ends[0] as usize..ends[1] as usize].to_vec();
            if *device != Device::Cpu {
                got.sort();
                list.sort();
            }
            assert_eq!(got, list);
        }
    }
    let (keys, values) = map.items().unwrap();
    let items = BTreeMap::from_iter(read::<K>(&keys).into_iter().zip(read::<V>(&values)));
    assert_eq!(items, plain.iter().map(|(&key, list)| (key, list[list.len() - 1])).collect());
    assert_eq!(BTreeSet::from_iter(read::<K>(&set.keys().unwrap())), plain.keys().copied().collect());
}

#[test]
fn with_keys_of_64_bits() {
    devices().iter().for_each(|device| agree(device, |key| key as i64, |value| value));
}

#[test]
fn with_keys_and_values_of_32_bits() {
    devices().iter().for_each(|device| agree(device, |key| key as i32, |value| value as u32));
}

#[test]
fn with_keys_and_values_of_different_widths() {
    agree(&Device::Cpu, |key| key as u32, |value| value as i64);
    agree(&Device::Cpu, |key| key, |value| value as i32);
}

#[test]
fn a_table_grows_only_for_keys_that_differ_and_stay() {
    for device in devices() {
        let mut set = HashSet::new(&device, 200, DType::U64).unwrap();
        for round in 0..8u64 {
            let keys = row(&device, &Vec::from_iter((0..600).map(|index| round * 1000 + index % 200)));
            set.insert(&keys).unwrap();
            assert_eq!((set.len(), set.capacity()), (200, 200));
            set.remove(&keys).unwrap();
        }
        set.insert(&row(&device, &Vec::from_iter(0..1000u64))).unwrap();
        assert!(set.len() == 1000 && (1000..=2000).contains(&set.capacity()), "{set:?}");
    }
}

#[test]
fn bad_arguments_are_named_and_change_nothing() {
    let cpu = &Device::Cpu;
    let mut map = HashMap::new(cpu, 10, DType::I64, DType::F32).unwrap();
    map.insert(&row(cpu, &[7i64]), &row(cpu, &[0.5f32])).unwrap();
    for (error, cause) in [
        (
            map.insert(&row(cpu, &[1i32]), &row(cpu, &[1f32])).unwrap_err(),
            "`keys` is i32[1], but must be dense i64",
        ),
        (map.insert(&row(cpu, &[1i64, 2]), &row(cpu, &[1f32])).unwrap_err(), "must have the shape of `keys`"),
        (map.insert(&row(cpu, &[1i64]), &row(&devices()[1], &[1f32])).unwrap_err(), "`values`"),
        (HashSet::new(cpu, 1, DType::F64).unwrap_err(), "keys must be integers"),
        (HashMap::new(cpu, 1, DType::I32, DType::U8).unwrap_err(), "32 or 64 bits"),
        (HashSet::new(cpu, usize::MAX, DType::I32).unwrap_err(), "at most 2^40"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(read::<f32>(&map.items().unwrap().1), [0.5]);
    // A host that is set to grant any request would grant this one.
    if std::fs::read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.trim() != "1") {
        assert!(matches!(HashMap::new(cpu, 1 << 40, DType::I64, DType::I64), Err(Error::NoRoom(_))));
    }
}
