"""The operands that each instruction is tried on, as bit patterns."""

import itertools
import random
import struct

WARP_SIZE = 32
FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
"""The bits of each format's exponent and fraction."""


def width(kind: str) -> int:
    """The bits of a PTX type, or of one of the narrower kinds of `values`."""
    special = {"pred": 1, "count": 32, "place": 32, "angle": 32, "f16x2": 32, "bf16x2": 32}
    return special.get(kind) or int(kind.lstrip("bfsu"))


def encode(kind: str, value: float) -> int:
    """The bits of `value`, which for bf16 are cut off and not rounded."""
    code = {"f16": "<e", "bf16": "<f", "f32": "<f", "f64": "<d"}[kind]
    bits = int.from_bytes(struct.pack(code, value), "little")
    return bits >> 16 if kind == "bf16" else bits


def float_edges(kind: str) -> list[int]:
    """Zeros, subnormals, neighbours of one, the addends that make ties, the largest values, and NaN."""
    exponent, fraction = FLOATS[kind]
    normal, sign = 1 << fraction, 1 << (exponent + fraction)
    one, infinity = encode(kind, 1.0), sign - normal
    tie = one - (fraction + 1) * normal
    signed = [0, 1, normal, one, one + 1, infinity - 1, infinity]
    positive = [normal - 1, one - 1, tie, tie + 1, infinity - normal, infinity + normal // 2, infinity + 1]
    plain = [encode(kind, value) for value in (0.5, 1.5, -3.0)]
    return signed + [bits | sign for bits in signed] + positive + plain


def conversion_edges(kind: str) -> list[int]:
    """Values at which a narrower type ties, overflows or underflows, each with both of its neighbours."""
    points = [0.5, 1.5, 2.5, 127.5, 128.5, 255.5, 32767.5, 2.0**-14]
    if kind != "f16":
        points += [65504.0, 65520.0, 65535.5, 2.0**-25, 3 * 2.0**-25, 2.0**31, 2.0**32, 2.0**63, 2.0**64]
        points += [1 + odd * 2.0**-bits for bits in (8, 11, 24) for odd in (1, 3)] + [2.0**-126]
    if kind == "f64":
        points += [2.0**-150, 2.0**-134, 2.0**128 - 2.0**103, 2.0**-126 - 2.0**-150, 2.0**-126 - 2.0**-151]
    return [encode(kind, sign * point) + step for point in points for sign in (1, -1) for step in (-1, 0, 1)]


def edges(kind: str) -> list[int]:
    """The values that are tried against each other."""
    if kind in FLOATS:
        return float_edges(kind)
    if kind.endswith("x2"):
        halves = float_edges(kind[:-2])
        return [low | high << 16 for low, high in zip(halves, halves[5:] + halves[:5], strict=True)]
    if kind == "pred":
        return [0, 1]
    if kind in ("count", "place"):
        places = [0, 1, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255]
        return places + [256, 2**32 - 1] * (kind == "count")
    if kind == "angle":
        return [0, 1, 1 << 31, 0x7F800000, 0xFF800000, 0x7FC00000] + [
            encode("f32", i / 4) for i in range(-25, 26)
        ]
    top = 1 << width(kind)
    near = [0, 1, 2, 3, -1, -2, -7, top // 2, top // 2 - 1, top // 2 + 1, top // 3, 127, 128, 255, 1 << 23]
    return sorted({value % top for value in near})


def draw(kind: str, rng: random.Random) -> int:
    """An ordinary value. Floats are near one, so that sums and products round."""
    if kind in FLOATS:
        return encode(kind, rng.uniform(-2, 2))
    if kind.endswith("x2"):
        return draw(kind[:-2], rng) | draw(kind[:-2], rng) << 16
    if kind == "angle":
        return encode("f32", rng.uniform(-6.28, 6.28))
    return rng.randrange(40) if kind in ("count", "place") else rng.getrandbits(width(kind))


def operand_rows(kinds: tuple[str, ...]) -> list[list[int]]:
    """Every pair of edge values in the first two operands, drawn ones in the rest, then ordinary values."""
    rng = random.Random(" ".join(kinds))
    pairs = itertools.product(*map(edges, kinds[:2]))
    rows = [[*pair, *(rng.choice(edges(kind)) for kind in kinds[2:])] for pair in pairs]
    if len(kinds) == 1 and kinds[0] in FLOATS:
        rows += [[bits] for bits in conversion_edges(kinds[0])]
    elif len(kinds) == 1 and kinds[0][0] in "su":
        ties = [(1 << bits) + odd for bits in (8, 11, 24, 53) for odd in (1, 3)] + [65519, 65520]
        rows += [[sign * tie % (1 << width(kinds[0]))] for tie in ties for sign in (1, -1)]
    return rows + ordinary_rows(kinds, WARP_SIZE + -len(rows) % WARP_SIZE)


def ordinary_rows(kinds: tuple[str, ...], count: int) -> list[list[int]]:
    """Rows with no edge values."""
    rng = random.Random(" ".join(kinds))
    return [[draw(kind, rng) for kind in kinds] for _ in range(count)]


def fragment_rows(kinds: tuple[str, ...], with_edges: bool) -> list[list[int]]:
    """Small whole numbers for four warps, whose sums are exact. Perhaps a few are infinite or NaN."""
    rng = random.Random(" ".join(kinds))

    def value(kind: str) -> int:
        if kind.endswith("x2"):
            return value(kind[:-2]) | value(kind[:-2]) << 16
        special = with_edges and rng.random() < 0.01
        return encode(kind, float(rng.choice(["inf", "-inf", "nan"])) if special else rng.randint(-4, 4))

    return [[value(kind) for kind in kinds] for _ in range(4 * WARP_SIZE)]
