//! Correct kernels give their results, and no finding, under every seed.

use std::collections::HashSet;

use raddle_sim::{Kernel, Traffic};

use crate::support::{PROGRAMS, THREADS, Trial, marked_lines, ptx};

fn load(entry: &'static str) -> Kernel {
    Kernel::parse(&ptx(PROGRAMS, entry), entry).unwrap()
}

fn results(entry: &'static str, blocks: usize) -> Vec<Vec<i32>> {
    let kernel = load(entry);
    let run = |seed| {
        Trial { blocks, seed, ..Trial::default() }.run(&kernel).unwrap_or_else(|error| panic!("{error}"))
    };
    (0..16).map(|seed| run(seed).0).collect()
}

fn expect(entry: &'static str, blocks: usize, count: usize, word: impl Fn(i32) -> i32) {
    let expected = Vec::from_iter((0..count as i32).map(word));
    results(entry, blocks).iter().for_each(|data| assert_eq!(data[..count], expected));
}

#[test]
fn recursive_calls_pass_structs() {
    fn fibonacci(n: i32) -> i32 {
        if n < 2 { n } else { fibonacci(n - 1) + fibonacci(n - 2) }
    }
    expect("recursion", 1, THREADS, |thread| {
        fibonacci(thread % 11) * 1000 + 2 * fibonacci(thread % 11 + 1) - 1
    });
}

#[test]
fn function_pointers_and_generic_pointers() {
    expect("pointers", 1, THREADS, |thread| {
        [2, -1][thread as usize % 2] * thread + [100, -200, 300][thread as usize % 3]
    });
}

#[test]
fn lanes_loop_and_switch_apart() {
    let next = |&n: &i32| (n != 1).then_some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 });
    expect("branches", 1, THREADS, |thread| std::iter::successors(Some(thread + 1), next).count() as i32 - 1);
}

#[test]
fn lanes_take_their_own_entries_of_a_branch_table() {
    expect("branch_table", 1, THREADS, |thread| [3, 2, 0][thread as usize % 3]);
}

#[test]
fn lanes_meet_at_different_shuffles() {
    expect(
        "diverged_shuffles",
        1,
        THREADS,
        |thread| if thread & 16 == 0 { -(thread ^ 16) } else { thread ^ 17 },
    );
}

#[test]
fn a_lock_admits_every_thread_in_an_order_that_the_seed_decides() {
    let orders = Vec::from_iter(
        results("spin_lock", 3).into_iter().map(|data| data[2..2 + data[1] as usize].to_vec()),
    );
    assert!(orders.iter().collect::<HashSet<_>>().len() > orders.len() / 2);
    for mut order in orders {
        order.sort_unstable();
        assert_eq!(order, Vec::from_iter((0..3 * THREADS as i32).step_by(8)));
    }
}

#[test]
fn blocks_wait_for_those_before_them() {
    expect("chained_scan", 12, 12, |block| (0..(block + 1) * THREADS as i32).sum());
}

#[test]
fn order_passes_through_barriers_fences_and_a_chain_of_atomics() {
    expect("last_block_sums", 9, THREADS, |thread| (0..9).map(|block| block * THREADS as i32 + thread).sum());
}

#[test]
fn named_barriers_and_flags_order_two_warps() {
    expect("producer_and_consumer", 1, 33, |lane| if lane == 32 { 42 } else { 3 * (31 - lane) + 96 });
}

#[test]
fn copies_feed_a_matrix_product() {
    expect("tile_product", 1, 256, |index| 1 + index / 16 * (index % 16));
}

#[test]
fn reading_the_same_word_for_long_is_no_deadlock() {
    expect("long_search", 1, 1, |_| 30_000);
}

#[test]
fn sectors_and_bank_conflicts_are_counted_by_line() {
    let kernel = load("strides");
    // For each of the two warps: sectors, conflicts among words, and conflicts among vectors in four passes.
    for (mode, sectors, of_words, of_vectors) in [(1, 4, 0, 0), (2, 8, 1, 4), (3, 12, 0, 0), (16, 32, 15, 28)]
    {
        let (_, lines) = Trial { mode, ..Trial::default() }.run(&kernel).unwrap();
        let at = |marker| {
            lines.iter().find(|line| marked_lines(&PROGRAMS, marker) == [line.line.line]).unwrap().traffic
        };
        let shared = |conflicts: u64| Traffic {
            shared_requests: 2,
            bank_conflicts: 2 * conflicts,
            ..Traffic::default()
        };
        assert_eq!(
            at("global stride"),
            Traffic { global_requests: 2, sectors: 2 * sectors, ..Traffic::default() }
        );
        assert_eq!(at("shared stride"), shared(of_words));
        assert_eq!(at("vector stride"), shared(of_vectors));
        assert_eq!(at("broadcast"), Traffic { global_requests: 2, sectors: 8, ..shared(0) });
    }
}
