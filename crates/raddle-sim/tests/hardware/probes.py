"""The instructions that are recorded, each with the error that the simulator is allowed.

In a probe's text, `a0`, `a1`... are the operands and `d0`, `d1`... the results. The errors of approximate
instructions are those of the PTX manual, plus the simulator's own rounding.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from edge_values import FLOATS, WARP_SIZE, fragment_rows, operand_rows, ordinary_rows

ROUNDINGS = ("rn", "rz", "rm", "rp")
INTEGERS = ("s16", "u16", "s32", "u32", "s64", "u64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")


@dataclass(frozen=True)
class Probe:
    """A few lines of PTX, and the operands of each thread that runs them."""

    text: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    rows: list[list[int]]
    relative: float = 0.0
    absolute: float = 0.0


def probe(text: str, results: str, operands: str) -> Probe:
    """`text` on the edge values of its operands' types."""
    kinds = tuple(operands.split())
    return Probe(text, tuple(results.split()), kinds, operand_rows(kinds))


def plain(opcode: str, result: str, *operands: str) -> Probe:
    """One instruction with one result."""
    names = "".join(f", a{index}" for index in range(len(operands)))
    return probe(f"{opcode} d0{names};", result, " ".join(operands))


def integers() -> Iterator[Probe]:
    """Arithmetic on integers."""
    for t in INTEGERS:
        for name in ("add", "sub", "mul.lo", "mul.hi", "min", "max"):
            yield plain(f"{name}.{t}", t, t, t)
        for name in ("div", "rem"):
            division = plain(f"{name}.{t}", t, t, t)
            # The manual defines no result for a division by zero.
            yield replace(division, rows=[[a, b or 5] for a, b in division.rows])
        for name in ("mad.lo", "mad.hi", "sad"):
            yield plain(f"{name}.{t}", t, t, t, t)
        if t[0] == "s":
            yield from (plain(f"{name}.{t}", t, t) for name in ("abs", "neg"))
        if not t.endswith("64"):
            whole = f"{t[0]}{2 * int(t[1:])}"
            yield plain(f"mul.wide.{t}", whole, t, t)
            yield plain(f"mad.wide.{t}", whole, t, t, whole)
        if not t.endswith("16"):
            for first, second in (("add", "addc"), ("sub", "subc")):
                text = f"{first}.cc.{t} d0, a0, a1; {second}.cc.{t} d1, a2, a0; {second}.{t} d2, 0, 0;"
                yield probe(text, f"{t} {t} {t}", f"{t} {t} {t}")
            yield probe(
                f"mad.lo.cc.{t} d0, a0, a1, a2; madc.hi.{t} d1, a0, a1, a2;", f"{t} {t}", f"{t} {t} {t}"
            )
    yield from (plain(f"{name}.sat.s32", "s32", "s32", "s32") for name in ("add", "sub"))
    yield plain("mad.hi.sat.s32", "s32", "s32", "s32", "s32")
    for t, part in itertools.product(("s32", "u32"), ("lo", "hi")):
        yield plain(f"mul24.{part}.{t}", t, t, t)
        yield plain(f"mad24.{part}.{t}", t, t, t, t)
    for name, a, b in itertools.product(("dp4a", "dp2a.lo", "dp2a.hi"), ("s32", "u32"), ("s32", "u32")):
        yield plain(f"{name}.{a}.{b}", "b32", "b32", "b32", "b32")


def bits() -> Iterator[Probe]:
    """Logic, shifts, fields and moves."""
    for t in ("pred", "b16", "b32", "b64"):
        yield from (plain(f"{name}.{t}", t, t, t) for name in ("and", "or", "xor"))
        yield plain(f"not.{t}", t, t)
        if t != "pred":
            yield plain(f"cnot.{t}", t, t)
            yield plain(f"shl.{t}", t, t, "count")
            yield plain(f"selp.{t}", t, t, t, "pred")
    yield from (plain(f"shr.{t}", t, t, "count") for t in INTEGERS)
    for t in ("b32", "b64"):
        yield from (plain(f"{name}.{t}", "u32", t) for name in ("popc", "clz"))
        yield plain(f"brev.{t}", t, t)
        yield plain(f"bfi.{t}", t, t, t, "place", "place")
    for t in INTEGERS[2:]:
        yield from (plain(f"{name}.{t}", "u32", t) for name in ("bfind", "bfind.shiftamt"))
        yield plain(f"bfe.{t}", t, t, "place", "place")
    for side, mode in itertools.product("lr", ("clamp", "wrap")):
        yield plain(f"shf.{side}.{mode}.b32", "b32", "b32", "b32", "count")
    yield plain("prmt.b32", "b32", "b32", "b32", "b32")
    yield from (
        probe(f"lop3.b32 d0, a0, a1, a2, {table};", "b32", "b32 b32 b32") for table in (0xEA, 0x96, 0x1B)
    )
    yield probe("mov.b64 {d0, d1}, a0; mov.b32 {d2, d3}, d1;", "b32 b32 b16 b16", "b64")
    yield probe("mov.b32 d0, {a0, a1}; mov.b64 d1, {a1, a0, a2, a1};", "b32 b64", "b16 b16 b16")


def comparisons() -> Iterator[Probe]:
    """Every comparison of a type in one probe."""
    ordered = ["eq", "ne", "lt", "le", "gt", "ge"]
    for t in (*INTEGERS, *FLOATS, "ftz.f32"):
        kind = t.removeprefix("ftz.")
        names = ordered + ([f"{name}u" for name in ordered] + ["num", "nan"] if kind in FLOATS else [])
        text = " ".join(f"setp.{name}.{t} d{index}, a0, a1;" for index, name in enumerate(names))
        yield probe(text, "pred " * len(names), f"{kind} {kind}")
    for logic in ("and", "or", "xor"):
        yield probe(f"setp.lt.{logic}.s32 d0|d1, a0, a1, !a2;", "pred pred", "s32 s32 pred")
    yield probe("setp.gt.f16x2 d0|d1, a0, a1;", "pred pred", "f16x2 f16x2")
    for result, t in (("u32", "f32"), ("f32", "s32"), ("f16", "f16"), ("f16x2", "f16x2"), ("u32", "bf16x2")):
        yield plain(f"set.le.{result}.{t}", result, t, t)
    for t, name in itertools.product(
        ("f32", "f64"), ("finite", "infinite", "number", "notanumber", "normal", "subnormal")
    ):
        yield plain(f"testp.{name}.{t}", "pred", t)


def floats() -> Iterator[Probe]:
    """Arithmetic whose result the manual defines."""
    forms = [f"{r}.{t}" for r in ROUNDINGS for t in ("f32", "f64")] + ["rn.ftz.f32", "rm.ftz.f32"]
    for form in forms:
        t = form[-3:]
        yield from (plain(f"{name}.{form}", t, t, t) for name in ("add", "sub", "mul", "div"))
        yield from (plain(f"{name}.{form}", t, t) for name in ("rcp", "sqrt"))
        yield plain(f"fma.{form}", t, t, t, t)
    yield plain("mad.rn.f32", "f32", "f32", "f32", "f32")
    for form in (*HALVES, "sat.f32", "ftz.f16", "sat.f16"):
        t = form.split(".")[-1]
        yield from (plain(f"{name}.rn.{form}", t, t, t) for name in ("add", "sub", "mul"))
        yield plain(f"fma.rn.{form}", t, t, t, t)
    yield from (plain(f"fma.rn.relu.{t}", t, t, t, t) for t in ("f16", "bf16x2"))
    for form in (*HALVES, "f32", "f64", "ftz.f32", "NaN.f32", "NaN.f16"):
        t = form.split(".")[-1]
        yield from (plain(f"{name}.{form}", t, t, t) for name in ("min", "max"))
        if "NaN" not in form:
            yield from (plain(f"{name}.{form}", t, t) for name in ("abs", "neg"))
    yield from (plain(f"copysign.{t}", t, t, t) for t in ("f32", "f64"))


def approximations() -> Iterator[Probe]:
    """Arithmetic whose result the manual only bounds."""
    ulp = 2.0**-23
    for flush in ("", ".ftz"):
        for name, error in (("rcp", 1.5 * ulp), ("sqrt", 1.5 * ulp), ("rsqrt", 2 * ulp), ("ex2", 2.5 * ulp)):
            yield replace(plain(f"{name}.approx{flush}.f32", "f32", "f32"), relative=error)
        yield replace(plain(f"lg2.approx{flush}.f32", "f32", "f32"), relative=2.5 * ulp, absolute=2.0**-22)
        for name in ("sin", "cos"):
            yield replace(plain(f"{name}.approx{flush}.f32", "f32", "angle"), absolute=2.0**-20.5 + ulp / 2)
        for name in ("approx", "full"):
            yield replace(plain(f"div.{name}{flush}.f32", "f32", "f32", "f32"), relative=2.5 * ulp)
    yield replace(plain("tanh.approx.f32", "f32", "f32"), relative=2.0**-11 + ulp)
    for t in ("f16", "f16x2"):
        yield replace(plain(f"ex2.approx.{t}", t, t), relative=2.0**-9.9 + 2.0**-11)
        yield replace(plain(f"tanh.approx.{t}", t, t), absolute=2.0**-10.987 + 2.0**-12)
    yield replace(plain("ex2.approx.ftz.bf16", "bf16", "bf16"), relative=2.0**-7 + 2.0**-8)
    yield replace(plain("tanh.approx.bf16", "bf16", "bf16"), absolute=2.0**-8 + 2.0**-9)
    # These two work on the upper 32 bits, which hold 20 of the fraction.
    yield from (
        replace(plain(f"{name}.approx.ftz.f64", "f64", "f64"), relative=2.0**-19) for name in ("rcp", "rsqrt")
    )
    yield replace(plain("rsqrt.approx.f64", "f64", "f64"), relative=2.0**-51)
    # The assembler may fuse this pair. The bound is half a unit of a product and one of a sum.
    kinds = ("f32",) * 3
    pair = "mul.f32 d0, a0, a1; add.f32 d0, d0, a2;"
    yield Probe(pair, ("f32",), kinds, ordinary_rows(kinds, 8 * WARP_SIZE), absolute=5 * ulp)


def conversions() -> Iterator[Probe]:
    """`cvt`, between every pair of types."""
    whole = ("s8", "u8", *INTEGERS)
    for to, source in itertools.permutations(whole, 2):
        yield plain(f"cvt.{to}.{source}", to, source)
        holds_all = int(to[1:]) > int(source[1:]) and (to[0] == "s" or source[0] == "u")
        if not holds_all:
            yield plain(f"cvt.sat.{to}.{source}", to, source)
    for t, rounding in itertools.product(FLOATS, ROUNDINGS):
        for integer in INTEGERS if t == "bf16" else whole:
            yield plain(f"cvt.{rounding}.{t}.{integer}", t, integer)
            yield plain(f"cvt.{rounding}i.{integer}.{t}", integer, t)
        yield plain(f"cvt.{rounding}i.{t}.{t}", t, t)
    for narrow, wide in (("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("bf16", "f64"), ("f32", "f64")):
        yield plain(f"cvt.{wide}.{narrow}", wide, narrow)
        yield from (plain(f"cvt.{rounding}.{narrow}.{wide}", narrow, wide) for rounding in ROUNDINGS)
    for form in (
        "ftz.f32.f32",
        "sat.f32.f32",
        "ftz.f64.f32",
        "rn.ftz.f32.f64",
        "rpi.ftz.s32.f32",
        "rn.relu.f16.f32",
    ):
        yield plain(f"cvt.{form}", *form.split(".")[-2:])
    for t, rounding in itertools.product(("f16x2", "bf16x2"), ("rn", "rz", "rn.relu")):
        yield plain(f"cvt.{rounding}.{t}.f32", t, "f32", "f32")
    yield plain("cvt.rna.tf32.f32", "f32", "f32")


def memory() -> Iterator[Probe]:
    """Loads and atomics. `slot` is the thread's result in global memory, and `own` its 16 shared bytes."""
    for t in ("s8", "u8", "s16", "u16", "s32", "u32"):
        yield probe(f"st.shared.b64 [own], a0; ld.shared.{t} d0, [own+4];", "b64", "b64")
    updates = [f"{name}.{t}" for name in ("min", "max") for t in INTEGERS[2:]]
    updates += [f"{name}.{t}" for name in ("and", "or", "xor", "exch", "cas") for t in ("b32", "b64")]
    updates += ["add.u32", "add.u64", "inc.u32", "dec.u32", "add.f32", "add.f64", "cas.b16"]
    updates += [f"add.noftz.{t}" for t in HALVES]
    for update, (space, place) in itertools.product(updates, (("global", "slot"), ("shared", "own"))):
        t = update.split(".")[-1]
        raw = "b32" if t.endswith("x2") else f"b{t.lstrip('bfsu')}"
        operands = ["a1", "a2"] if update.startswith("cas") else ["a1"]
        text = f"st.{space}.{raw} [{place}], a0; atom.{space}.{update} d0, [{place}], {', '.join(operands)};"
        yield probe(f"{text} ld.{space}.{raw} d1, [{place}];", f"{t} {t}", f"{t} " * (1 + len(operands)))
    for size, read in ((16, 16), (16, 5), (16, 0), (8, 8), (4, 2)):
        text = f"st.shared.v2.b64 [own], {{a1, a0}}; cp.async.ca.shared.global [own], [row], {size}, {read};"
        yield probe(text + " cp.async.wait_all; ld.shared.v2.b64 {d0, d1}, [own];", "b64 b64", "b64 b64")
    for count, layout in itertools.product((1, 2, 4), ("", ".trans")):
        load = f"ldmatrix.sync.aligned.m8n8.x{count}{layout}.shared.b16 {group('d', 0, count)}, [own];"
        text = f"st.shared.v2.b64 [own], {{a0, a1}}; bar.warp.sync -1; {load}"
        yield Probe(text, ("b32",) * count, ("b64", "b64"), ordinary_rows(("b64", "b64"), WARP_SIZE))


def collectives() -> Iterator[Probe]:
    """Shuffles, votes and reductions."""
    rng = random.Random(0)
    limits = [clamp | (WARP_SIZE - size) << 8 for size in (32, 16, 4) for clamp in (0, 31, 9)]
    rows = [[rng.getrandbits(32), rng.randrange(40), limit] for limit in limits for _ in range(WARP_SIZE)]
    for mode in ("up", "down", "bfly", "idx"):
        yield Probe(f"shfl.sync.{mode}.b32 d0|d1, a0, a1, a2, -1;", ("b32", "pred"), ("b32",) * 3, rows)
    votes = [[int(rng.random() < share)] for share in (0, 0.1, 0.9, 1) for _ in range(WARP_SIZE)]
    for mode, result in (("all", "pred"), ("any", "pred"), ("uni", "pred"), ("ballot", "b32")):
        text = f"vote.sync.{mode}.{result} d0, a0, -1; vote.sync.{mode}.{result} d1, !a0, -1;"
        yield Probe(text, (result, result), ("pred",), votes)
    for mode, result in (("and", "pred"), ("or", "pred"), ("popc", "u32")):
        yield Probe(f"bar.red.{mode}.{result} d0, 0, a0;", (result,), ("pred",), votes)
    for t in ("b32", "b64"):
        values = [[rng.randrange(kinds) << int(t[1:]) - 3] for kinds in (1, 2, 8) for _ in range(WARP_SIZE)]
        text = f"match.any.sync.{t} d0, a0, -1; match.all.sync.{t} d1|d2, a0, -1;"
        yield Probe(text, ("b32", "b32", "pred"), (t,), values)
    for form in ("add.s32", "min.s32", "max.s32", "min.u32", "max.u32", "and.b32", "or.b32", "xor.b32"):
        yield probe(f"redux.sync.{form} d0, a0, -1;", "b32", "b32 b32")
    names = ("laneid", "lanemask_lt", "lanemask_le", "lanemask_eq", "lanemask_ge", "lanemask_gt", "nctaid.x")
    yield probe(
        " ".join(f"mov.u32 d{i}, %{name};" for i, name in enumerate(names)), "u32 " * len(names), "u32"
    )


def group(letter: str, first: int, count: int) -> str:
    """Consecutive operands in braces."""
    return "{" + ", ".join(f"{letter}{first + index}" for index in range(count)) + "}"


def products() -> Iterator[Probe]:
    """`mma`. Whole numbers must agree exactly, and other sums within a share of the largest possible."""
    forms = [(depth, "f32", t, t) for t in ("f16", "bf16") for depth in (8, 16)]
    forms += [
        (8, "f16", "f16", "f16"),
        (16, "f16", "f16", "f16"),
        (4, "f32", "tf32", "tf32"),
        (8, "f32", "tf32", "tf32"),
    ]
    forms += [(depth, "s32", a, b) for depth in (16, 32) for a in ("s8", "u8") for b in ("s8", "u8")]
    for depth, total, a, b in forms:
        kind, in_register = {"f16": ("f16x2", 2), "bf16": ("bf16x2", 2), "tf32": ("f32", 1)}.get(
            a, ("b32", 4)
        )
        count, sums = depth // (4 * in_register), ("f16x2",) * 2 if total == "f16" else (total,) * 4
        lists = [
            group("d", 0, len(sums)),
            group("a", 0, 2 * count),
            group("a", 2 * count, count),
            group("a", 3 * count, len(sums)),
        ]
        text = f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{a}.{b}.{total} {', '.join(lists)};"
        kinds = (kind,) * (3 * count) + sums
        share = {"s32": 0.0, "f32": 2.0**-22, "f16": 2.0**-10}[total]
        yield Probe(text, sums, kinds, ordinary_rows(kinds, 4 * WARP_SIZE), absolute=share * (4 * depth + 2))
        if total != "s32":
            yield from (
                Probe(text, sums, kinds, fragment_rows(kinds, with_edges)) for with_edges in (False, True)
            )


def every_probe() -> list[Probe]:
    """All of them, in the fixture's order."""
    families = (
        integers,
        bits,
        comparisons,
        floats,
        approximations,
        conversions,
        memory,
        collectives,
        products,
    )
    return [each for family in families for each in family()]
