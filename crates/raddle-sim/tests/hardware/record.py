"""Runs every probe on a GPU of compute capability 9.0, and saves the results that the simulator is held to.

Usage: python3 record.py recorded.json.gz

It needs the driver and nothing else.
"""

import argparse
import ctypes
import gzip
import json
from pathlib import Path

from edge_values import WARP_SIZE, width
from probes import Probe, every_probe

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def register(kind: str) -> str:
    """The type of the register that holds a kind of value."""
    return "pred" if kind == "pred" else f"b{max(16, width(kind))}"


def entry(name: str, probe: Probe) -> str:
    """A kernel in which each thread reads a row of 64-bit words, runs the probe, and writes another row."""
    lines = [
        f".visible .entry {name}(.param .u64 rows, .param .u64 results) {{",
        ".reg .b32 own, thread; .reg .b64 row, slot, word;",
        f".shared .align 16 .b8 scratch[{16 * WARP_SIZE}];",
        *(f".reg .{register(kind)} a{index};" for index, kind in enumerate(probe.operands)),
        *(f".reg .{register(kind)} d{index};" for index, kind in enumerate(probe.results)),
        "mov.u32 own, scratch; mov.u32 thread, %tid.x; mad.lo.u32 own, thread, 16, own;",
        "{ .reg .b32 block; mov.u32 block, %ctaid.x; mad.lo.u32 thread, block, 32, thread; }",
        f"ld.param.u64 row, [rows]; mad.wide.u32 row, thread, {8 * len(probe.operands)}, row;",
        f"ld.param.u64 slot, [results]; mad.wide.u32 slot, thread, {8 * len(probe.results)}, slot;",
    ]
    for index, kind in enumerate(probe.operands):
        if kind == "pred":
            lines.append(f"ld.global.b64 word, [row+{8 * index}]; setp.ne.b64 a{index}, word, 0;")
        else:
            lines.append(f"ld.global.{register(kind)} a{index}, [row+{8 * index}];")
    lines.append(probe.text)
    for index, kind in enumerate(probe.results):
        if kind == "pred":
            lines.append(f"selp.b64 word, 1, 0, d{index}; st.global.b64 [slot+{8 * index}], word;")
        else:
            lines.append(f"st.global.{register(kind)} [slot+{8 * index}], d{index};")
    return "\n".join([*lines, "}\n"])


class Gpu:
    """The first card, through the driver's C interface."""

    def __init__(self, ptx: str) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        context, self.module = ctypes.c_void_p(), ctypes.c_void_p()
        name, version = ctypes.create_string_buffer(256), ctypes.c_int()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuDeviceGetName", name, len(name), 0)
        self.call("cuDriverGetVersion", ctypes.byref(version))
        self.call("cuModuleLoadData", ctypes.byref(self.module), ptx.encode())
        self.name, self.cuda_version = name.value.decode(), version.value

    def call(self, function: str, *arguments: object) -> None:
        """Calls the driver, and raises its error."""
        if status := getattr(self.library, function)(*arguments):
            raise RuntimeError(f"{function} failed with status {status}")

    def run(self, name: str, probe: Probe) -> list[int]:
        """The result words of all threads."""
        words = [word for row in probe.rows for word in row]
        rows = (ctypes.c_uint64 * len(words))(*words)
        results = (ctypes.c_uint64 * (len(probe.rows) * len(probe.results)))()
        function, pointers = ctypes.c_void_p(), [ctypes.c_uint64(), ctypes.c_uint64()]
        for pointer, array in zip(pointers, (rows, results), strict=True):
            self.call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(ctypes.sizeof(array)))
            self.call("cuMemcpyHtoD_v2", pointer, array, ctypes.c_size_t(ctypes.sizeof(array)))
        self.call("cuModuleGetFunction", ctypes.byref(function), self.module, name.encode())
        parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, pointers))
        blocks = len(probe.rows) // WARP_SIZE
        self.call("cuLaunchKernel", function, blocks, 1, 1, WARP_SIZE, 1, 1, 0, None, parameters, None)
        self.call("cuMemcpyDtoH_v2", results, pointers[1], ctypes.c_size_t(ctypes.sizeof(results)))
        return list(results)


def main() -> None:
    """Records the probes into the file that the command line names."""
    parser = argparse.ArgumentParser(description="Record what a GPU computes for each PTX instruction.")
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    probes = every_probe()
    gpu = Gpu(HEADER + "".join(entry(f"probe_{index}", probe) for index, probe in enumerate(probes)))
    tables: dict[tuple[tuple[int, ...], ...], int] = {}
    records = [
        {
            "text": probe.text,
            "ptx": HEADER + entry("probe", probe),
            "table": tables.setdefault(tuple(map(tuple, probe.rows)), len(tables)),
            "types": probe.results,
            "relative": probe.relative,
            "absolute": probe.absolute,
            "results": gpu.run(f"probe_{index}", probe),
        }
        for index, probe in enumerate(probes)
    ]
    fixture = {"card": gpu.name, "cuda": gpu.cuda_version, "tables": list(tables), "probes": records}
    output.write_bytes(gzip.compress(json.dumps(fixture, separators=(",", ":")).encode(), mtime=0))
    print(f"recorded {len(records)} probes on {gpu.name}")


if __name__ == "__main__":
    main()
