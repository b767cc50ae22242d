//! Each kind of mistake is found, at its line and under every seed, and the repaired kernel is clean.

use std::collections::HashSet;

use raddle_sim::Hazard::{self, *};
use raddle_sim::{Error, Finding, Kernel};

use crate::support::{PLANTED, Trial, marked_lines, ptx};

const SEEDS: u64 = 8;

fn find(kernel: &Kernel, trial: Trial) -> Finding {
    match trial.run(kernel) {
        Err(Error::Found(finding)) => *finding,
        other => panic!("seed {} found nothing: {:?}", trial.seed, other.err()),
    }
}

/// Checks one planted kernel. `thread` is the culprit, where only one can be.
fn expect(entry: &'static str, trial: Trial, hazard: Hazard, buffer: Option<&str>, thread: Option<u32>) {
    let kernel = Kernel::parse(&ptx(PLANTED, entry), entry).unwrap();
    let lines = marked_lines(&PLANTED, entry);
    for seed in 0..SEEDS {
        let finding = find(&kernel, Trial { seed, ..trial });
        let own = finding.source.last().unwrap();
        assert_eq!((finding.hazard, finding.buffer.as_deref()), (hazard, buffer), "{finding}");
        assert!(
            finding.kernel == entry && own.file == PLANTED.name && lines.contains(&own.line),
            "{finding}"
        );
        assert!(thread.is_none_or(|thread| thread == finding.thread), "{finding}");
        for other in lines.iter().filter(|&&line| line != own.line) {
            assert!(finding.detail.contains(&format!("{}:{other}", PLANTED.name)), "{finding}");
        }
        Trial { seed, mode: 1, ..trial }
            .run(&kernel)
            .unwrap_or_else(|error| panic!("repaired, but: {error}"));
    }
}

macro_rules! planted {
    ($($entry:ident: $hazard:expr, $buffer:expr, $thread:expr $(, $field:ident = $value:expr)*;)+) => {$(
        #[test]
        fn $entry() {
            expect(stringify!($entry), Trial { $($field: $value,)* ..Trial::default() }, $hazard, $buffer, $thread);
        }
    )+};
}

planted! {
    past_the_end: OutOfBounds, Some("data"), Some(63);
    before_the_start: OutOfBounds, Some("input"), Some(0);
    past_a_shared_array: OutOfBounds, Some("first"), Some(63);
    past_a_local_array: OutOfBounds, Some("local memory"), None;
    misaligned: Misaligned, Some("data"), None;
    writes_an_input: ReadOnly, Some("input"), None;
    unwritten_global: Unwritten, Some("fresh"), Some(9);
    unwritten_shared: Unwritten, Some("halves"), Some(40);
    unwritten_local: Unwritten, Some("local memory"), None;
    missing_barrier: SharedRace, Some("words"), None;
    missing_warp_barrier: SharedRace, Some("words"), None;
    one_reader_left_out: SharedRace, Some("words"), None;
    blocks_overlap: GlobalRace, Some("data"), None, blocks = 9;
    flag_without_fence: GlobalRace, Some("data"), Some(0), blocks = 2;
    fence_of_the_block_only: GlobalRace, Some("data"), Some(0), blocks = 2;
    flag_without_acquire: GlobalRace, Some("data"), Some(0), blocks = 2;
    atomics_of_the_block_only: GlobalRace, Some("data"), None, blocks = 2;
    reads_before_the_wait: BeforeWait, Some("data"), None, dependent = true;
    non_coherent_after_the_wait: NonCoherent, Some("data"), None, dependent = true;
    non_coherent_own_write: NonCoherent, Some("data"), None;
    waits_for_too_few_copies: CopyInFlight, Some("stages"), None;
    barrier_before_the_copies_wait: CopyInFlight, Some("vectors"), None;
    overwrites_the_source_of_a_copy: CopyInFlight, Some("data"), None;
    resets_a_counter_too_soon: GlobalRace, Some("data"), Some(0), blocks = 3;
    barrier_of_some_lanes: DivergentBarrier, None, None;
    barriers_in_two_branches: DivergentBarrier, None, None;
    product_of_half_a_warp: DivergentBarrier, None, None;
    crossed_barriers: Deadlock, None, None;
    waits_for_a_block_with_no_room: Deadlock, None, Some(0), blocks = 5;
    counts_past_its_end: EndlessLoop, None, None, budget = 20_000;
    traps: Trap, None, Some(33);
}

#[test]
fn a_seed_replays_its_finding_on_any_thread_and_others_differ() {
    let kernel = Kernel::parse(&ptx(PLANTED, "blocks_overlap"), "blocks_overlap").unwrap();
    let findings = || {
        Vec::from_iter((0..SEEDS).map(|seed| find(&kernel, Trial { blocks: 9, seed, ..Trial::default() })))
    };
    let first = findings();
    std::thread::scope(|scope| {
        for replay in [scope.spawn(findings), scope.spawn(findings)] {
            assert_eq!(replay.join().unwrap(), first);
        }
    });
    assert!(first.iter().map(|finding| finding.block).collect::<HashSet<_>>().len() > 1);
}
