"""`raddle.tables` on each library's arrays. The Rust tests compare the tables with plain maps."""

import concurrent.futures

import numpy
import pytest
import torch
from conftest import FIXTURES, run_python

from raddle import tables


def test_results_are_where_the_keys_are(place):
    keys, asked = (
        place.put(torch.tensor(each, dtype=torch.int32)) for each in ([[0, -1], [7, 7]], [[7, 0, 5]])
    )
    options = {"device": place.device, "key_dtype": "int32"}
    table = tables.HashMap(2, value_dtype="float32", **options)
    table.insert(keys, place.put(torch.tensor([[0.5, 1.5], [2.5, 3.5]])))
    values, found = map(place.get, table.get(asked))
    assert (values.tolist(), found.tolist(), found.dtype) == (
        [[3.5, 0.5, 0]],
        [[True, True, False]],
        torch.bool,
    )
    assert (table.remove(asked), len(table)) == (2, 1)
    assert [place.get(each).tolist() for each in table.items(like=keys)] == [[-1], [1.5]]
    for kind in (
        tables.HashSet(9, **options),
        tables.CuckooFilter(9, place.device),
        tables.BloomFilter(9, device=place.device),
    ):
        kind.insert(keys)
        assert place.get(kind.contains(asked)).tolist() == [[True, True, False]]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_the_first_arrays_give_the_sign_and_every_key_fits(dtype, tmp_path):
    keys = numpy.array([0, 2**64 - 1, 2**63, 1], "uint64").astype(dtype)
    table = tables.HashMap(0, device="cpu")
    table.insert([], [])
    table.insert(keys[::-1], keys[::-1])
    table.save(tmp_path / "map")
    for each in tables.HashMap.load(tmp_path / "map", "cpu").items():
        numpy.testing.assert_array_equal(numpy.sort(each), numpy.sort(keys), strict=True)
    assert table.get(numpy.array([1, 2], ">i2"))[1].tolist() == [True, False]
    assert table.contains(-1) and table.get([])[0].shape == (0,)


def test_a_list_may_hold_any_unsigned_integers():
    hashes, table, bloom = (
        [1, 2**63, 2**64 - 1],
        tables.HashMap(4, "cpu"),
        tables.BloomFilter(4, device="cpu"),
    )
    table.insert(hashes, hashes[::-1])
    bloom.insert(hashes)
    assert table.get(hashes)[0].tolist() == hashes[::-1]
    assert bloom.contains(numpy.array(hashes, "uint64")).all()


def test_counters_and_multimaps():
    counter, multi = tables.Counter(4, "cpu"), tables.MultiMap(4, "cpu")
    counter.insert([5, 5, 6])
    counter.insert([5, 9], counts=10)
    assert counter.get([5, 6, 9, 1])[0].tolist() == [12, 1, 10, 0]
    multi.insert([5, 6, 5], [0.5, 1.5, 2.5])
    assert [each.tolist() for each in multi.get([5, 1, 6])] == [[0.5, 2.5, 1.5], [0, 2, 2, 3]]
    assert (multi.remove([5, 5]), len(multi)) == (2, 1)


def test_cuckoo_and_kmer_filters():
    cuckoo = tables.CuckooFilter(100, "cpu")
    accepted = cuckoo.insert(numpy.arange(400, dtype="int16"))
    assert accepted[:100].all() and len(cuckoo) == accepted.sum() < 400
    assert cuckoo.remove(numpy.arange(400)[accepted]).all() and len(cuckoo) == 0
    kmers = tables.KmerFilter(1000, k=5, device="cpu")
    kmers.insert("gattacaNCCCC")
    assert kmers.contains(b"TGTAATCCCC").tolist() == [True] * 3 + [False] * 3
    assert kmers.contains(torch.tensor(list(b"GAT"), dtype=torch.uint8)).shape == (0,)


def test_bad_input_is_named_and_changes_nothing(tmp_path):
    table = tables.HashMap(4, "cpu", key_dtype=numpy.int32, value_dtype=torch.int32)
    table.insert([1], [2])
    for call, kind, cause in [
        (lambda: table.insert([2**40], [1]), ValueError, "does not fit the table's int32"),
        (lambda: table.insert([1.5], [1]), TypeError, "`keys` is float64"),
        (lambda: table.insert([3], [1.5]), TypeError, "`values` is float64"),
        (lambda: table.insert([3, 4], [1, 2, 3]), ValueError, "must have that of `keys`"),
        (lambda: table.save(tmp_path / "no" / "folder"), FileNotFoundError, "folder"),
        (lambda: table.insert([-1, 2**63], 1), ValueError, "both negative and uint64"),
        (lambda: tables.Counter(4, "cpu").insert([1], 0.5), TypeError, "`counts` is float64"),
        (lambda: tables.HashSet(4, "cpu", key_dtype="u4").insert(numpy.int16([-1])), ValueError, "not fit"),
        (lambda: tables.HashMap(-1), ValueError, "`capacity` is -1"),
        (lambda: tables.HashMap(4, "tpu"), ValueError, "not a device"),
        (lambda: tables.HashMap.load(tmp_path / "absent", "cpu"), FileNotFoundError, "absent"),
        (
            lambda: tables.HashMap.load(FIXTURES / "tables-1" / "bloom", "cpu"),
            ValueError,
            "holds a BloomFilter",
        ),
        (lambda: tables.BloomFilter(4, 0), ValueError, "false_positive_rate"),
        (
            lambda: tables.KmerFilter(4, alphabet="protein", canonical=True, device="cpu"),
            ValueError,
            "only DNA",
        ),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert [each.tolist() for each in table.items()] == [[1], [2]]


def test_a_table_that_cannot_grow_keeps_what_it_had():
    printed = run_python("""
        import resource, numpy
        from raddle import tables

        keys, counter = numpy.arange(5_000_000), tables.Counter(3_000_000, "cpu")
        counter.insert(keys[:100_000])
        counter.get(keys[:100_000])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 80_000_000, resource.RLIM_INFINITY))
        try:
            counter.insert(keys)
        except MemoryError as error:
            print(error)
        print(len(counter), len(counter.items()[0]), counter.get(keys[:200_000])[0].sum())
    """)
    assert "keeps its 100000 keys" in printed and printed.endswith("100000 100000 100000"), printed


def test_threads_take_turns():
    counter = tables.Counter(0, "cpu", key_dtype="int64")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(counter.insert, [numpy.arange(20_000)] * 16))
    assert (counter.items()[1] == 16).all() and len(counter) == 20_000
