"""Plain kernels and their launch plan, from tensors that are formulas of their indices."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

Index = Sequence[str]


@dataclass
class Lazy:
    """A tensor that is computed where it is read. Its sizes are text that both C and a launch plan take."""

    shape: list[str]
    # The C expression of an element, as a float.
    at: Callable[[Index], str]
    # Whether reading it costs no arithmetic.
    is_stored: bool = False


def grouped(text: str) -> str:
    return text if re.fullmatch(r"[\w.]+", text) else f"({text})"


def product(sizes: Sequence[str]) -> str:
    return " * ".join(grouped(size) for size in sizes if size != "1") or "1"


def flat(index: Index, shape: Sequence[str]) -> str:
    """The place of an element in row-major order."""
    terms = [
        product([at, *shape[dim + 1 :]]) for dim, at in enumerate(index) if at != "0" and shape[dim] != "1"
    ]
    return " + ".join(terms) or "0"


def unflat(place: str, shape: Sequence[str]) -> list[str]:
    """The reverse of `flat`."""

    def digit(dim: int) -> str:
        inner = product(shape[dim + 1 :])
        quotient = grouped(place) + (f" / {grouped(inner)}" if inner != "1" else "")
        return quotient + (f" % {grouped(shape[dim])}" if product(shape[:dim]) != "1" else "")

    return ["0" if size == "1" else digit(dim) for dim, size in enumerate(shape)]


def _declared(letter: str, place: str, shape: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names of an index, and the line that sets them."""
    names = ["0" if size == "1" else f"{letter}{dim}" for dim, size in enumerate(shape)]
    digits = [
        f"{name} = {digit}" for name, digit in zip(names, unflat(place, shape), strict=True) if name != "0"
    ]
    return names, [f"[[maybe_unused]] i64 {', '.join(digits)};"] if digits else []


@dataclass
class Reduction:
    """How the terms of one element are combined."""

    over: list[str]
    # From the element's index and the term's.
    term: Callable[[Index, Index], str]
    combine: str = "Sum"
    # Whether a warp shares the terms of an element.
    is_shared: bool = False


@dataclass
class Writer:
    # The C type of each operand and workspace, and the formula of each size, by name.
    pointers: dict[str, str]
    sizes: dict[str, str]
    workspace: dict[str, str] = field(default_factory=dict)
    kernels: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)

    def unused(self, stem: str) -> str:
        """A name that is no operand's or size's, with or without a number after it."""
        while any(
            re.fullmatch(rf"{stem}\d*", name)
            for name in (*self.pointers, *self.sizes)
            if name not in self.workspace
        ):
            stem += "_"
        return stem

    def store(
        self, label: str, shape: list[str], element: Callable[[Index], str] | Reduction, into: str = ""
    ) -> Lazy:
        """Adds the kernel that computes a tensor into the output `into`, or else into a new workspace."""
        name, count = into or f"{self.unused(label)}{len(self.workspace)}", product(shape)
        if not into:
            self.pointers[name], self.workspace[name] = "float", product(["4", *shape])
        lanes = 32 if isinstance(element, Reduction) and element.is_shared else 1
        at, step, total = map(self.unused, ("at", "step", "total"))
        index, lines = _declared(self.unused("i"), at, shape)
        if isinstance(element, Reduction):
            term, declaration = _declared(self.unused("r"), step, element.over)
            first, start = (
                "lane_index()" if lanes > 1 else "0",
                "0" if element.combine == "Sum" else "-infinity()",
            )
            lines += [
                f"double {total} = {start};",
                f"for (i64 {step} = {first}; {step} < {product(element.over)}; {step} += {lanes}) {{",
                *(f"    {line}" for line in declaration),
                f"    {total} = {element.combine}{{}}({total}, double({element.term(index, term)}));",
                "}",
                *[f"{total} = warp_reduce({total}, {element.combine}{{}});", "if (lane_index() > 0) return;"]
                * (lanes > 1),
            ]
        value = total if isinstance(element, Reduction) else element(index)
        place = "(i64(blockIdx.x) * THREADS + threadIdx.x)" + " / 32" * (lanes > 1)
        lines = [f"i64 {at} = {place};", f"if ({at} >= {count}) return;", *lines]
        lines.append(f"{name}[{at}] = narrow<{self.pointers[name]}>({value});")
        self.add(f"make_{name}", lines, [name], f"ceil_div({product([*shape, str(lanes)])}, BLOCK)")
        return Lazy(shape, lambda index: f"{name}[{flat(index, shape)}]", is_stored=True)

    def add(
        self, entry: str, lines: list[str], written: list[str], blocks: str, takes_all: bool = False
    ) -> None:
        body = "".join(f"    {line}\n" for line in lines)
        words = set(re.findall(r"(?<![\w.])\w+", body))
        pointers = [name for name in self.pointers if takes_all or name in words]
        sizes = [name for name in self.sizes if takes_all or name in words]
        parameters = [f"{'const ' * (name not in written)}{self.pointers[name]}* {name}" for name in pointers]
        parameters += [f"i64 {name}" for name in sizes]
        self.kernels.append(f"KERNEL {entry}({', '.join(parameters)}) {{\n{body}}}\n")
        args = json.dumps([*pointers, *(f"long({name})" for name in sizes)])
        self.launches.append(
            f'[[launch]]\nentry = "{entry}"\ngrid = ["{blocks}"]\nthreads = "BLOCK"\nargs = {args}\n'
        )

    def candidate(self, requires: str = "") -> dict[str, str]:
        tables = [("let", self.sizes), ("workspace", self.workspace)]
        sections = [
            f"[{title}]\n" + "".join(f'{k} = "{v}"\n' for k, v in rows.items())
            for title, rows in tables
            if rows
        ]
        start = f'requires = "{requires}"\n' if requires else ""
        return {
            "source": "\n".join(['#include "reduce.cuh"\n', *self.kernels]),
            "plan": "\n".join(
                [start, "[parameters]\nBLOCK = [128, 64, 256, 512]\n", *sections, *self.launches]
            ),
        }
