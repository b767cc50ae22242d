"""Object detection with GTR."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import numpy

from raddle import _native
from raddle._arraylike import cast, find_library, on_host
from raddle._arrays import Array, dtype_name, library_of
from raddle._attributes import number
from raddle._held import allocated, held
from raddle._words import describe

__all__ = ["Detection", "Detector"]


@dataclass(frozen=True, slots=True)
class Detection:
    """One object in a picture.

    Attributes:
        class_id: Its class, from 0.
        label: That class's name.
        score: From 0 to 1.
        box: Left, top, right and bottom, in the picture's pixels. They may lie outside it.
    """

    class_id: int
    label: str
    score: float
    box: tuple[float, ...]


def _from_pillow(image: Any) -> Array:
    """As its file would be read. Pillow's own conversion neither turns a picture nor scales 16 bits."""
    upright = importlib.import_module("PIL.ImageOps").exif_transpose(image)
    if upright.mode.startswith("I;16"):
        return (numpy.asarray(upright) / 257).round().astype("uint8")
    if upright.mode in ("I", "F"):
        raise TypeError(f"`image` has Pillow's mode {upright.mode}, whose range is unknown; make it uint8")
    return numpy.asarray(upright.convert("RGB"))


def _source(image: Any) -> Any:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    pixels = _from_pillow(image) if type(image).__module__.startswith("PIL.") else on_host(image)
    if pixels.dtype != "uint8" or pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise TypeError(
            f"`image` is {describe(image)} of {pixels.dtype} and shape {pixels.shape}, "
            "but must be a file, or uint8 of (height, width) or (height, width, 3 or 4)"
        )
    pixels = numpy.broadcast_to(numpy.atleast_3d(pixels)[..., :3], (*pixels.shape[:2], 3))
    return pixels.shape[1], pixels.shape[0], pixels.tobytes()


class Detector:
    """GTR on one device: in float32 on the CPU, and in float16 on a GPU. Every call waits for its result.

    An image is a JPEG, PNG or WebP file, one of Pillow's, or uint8 of `(height, width, 3)` in RGB. One that
    cannot be read raises `OSError`.

    Args:
        model: A checkpoint's file, a folder with one, or on the Hub `OWNER/NAME` or `OWNER/NAME/FILE`.
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, `"sim"`, or `"auto"` for a GPU if there is one.
        size: The side of the square to which pictures are stretched: a multiple of 32 from 160 to 4096.

    Attributes:
        labels: Each class's name.
    """

    def __init__(self, model: str | os.PathLike[str], device: Any = "auto", *, size: int = 640) -> None:
        self._size = int(number("`size`", size, int, 0, 2**31))
        self._detector = _native.Detector(os.fspath(model), str(device), self._size)
        self._shapes = self._detector.shapes()
        self.labels = self._detector.labels

    def detect(self, image: Any, threshold: float = 0.25) -> list[Detection]:
        """The best 300 pairs of a box and a class that score above `threshold`, best first."""
        found = self._detector.detect(_source(image), threshold)
        return [Detection(class_id, label, score, tuple(box)) for class_id, label, score, box in found]

    def normalize(self, image: Any) -> Array:
        """An image as the model reads it, as a NumPy array of `(3, size, size)`."""
        row, result = allocated(numpy.empty(0), (3, self._size, self._size), "float32")
        self._detector.normalize(_source(image), result)
        return row.reshape(3, self._size, self._size)

    def features(self, input: Any) -> list[Array]:
        """The backbone's streams after blocks 4, 8 and 12, each `(batch, width, size / 16, size / 16)`.

        Args:
            input: An image, or normalized floats of `(batch, 3, size, size)`, whose library and device the
                results have.
        """
        side = self._size // 16
        return [each.swapaxes(1, 2).reshape(len(each), -1, side, side) for each in self._run(input, 0, 3)]

    def __call__(self, input: Any) -> tuple[Array, Array]:
        """The logits, `(batch, 300, classes)`, and the boxes, for what `features` takes.

        A box is its center and its size, as shares of the picture.
        """
        logits, boxes = self._run(input, 3, 5)
        return logits, boxes

    def _run(self, input: Any, first: int, end: int) -> list[Array]:
        if not find_library(input) or "float" not in dtype_name(input.dtype):
            input = self.normalize(input)
        batch, wanted = input[None] if input.ndim == 3 else input, (3, self._size, self._size)
        if tuple(batch.shape[1:]) != wanted or len(batch) == 0:
            raise ValueError(f"`input` has shape {tuple(input.shape)}, but must be one or more of {wanted}")
        outputs: list[list[Array]] = [[] for _ in range(first, end)]
        for picture in batch:
            rows, results = zip(
                *(allocated(batch, tuple(shape), "float32") for shape in self._shapes[first:end]), strict=True
            )
            self._detector.run(held(cast(picture, "float32")), first, results)
            for output, row, shape in zip(outputs, rows, self._shapes[first:end], strict=True):
                output.append(row.reshape(shape))
        return [
            library_of("input", batch).xp.stack(output) if len(output) > 1 else output[0][None]
            for output in outputs
        ]
