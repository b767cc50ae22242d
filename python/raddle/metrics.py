"""BLEU on padded token ids, with NLTK's results."""

import json
from collections.abc import Sequence
from typing import Any

from raddle._arraylike import as_array, cast
from raddle._arrays import Array, dtype_name
from raddle._attributes import Json, number
from raddle._operator import Operator

__all__ = ["corpus_bleu", "sentence_bleu"]

_BLEU = Operator(
    "bleu",
    {"references": "references", "hypotheses": "hypotheses"},
    {"pad_id": Json, "smoothing": int, "weights": Json, "corpus": bool},
)
_BLEU_4 = (0.25, 0.25, 0.25, 0.25)


def _scores(
    references: Any, hypotheses: Any, pad_id: int, smoothing: int, weights: Sequence[float], corpus: bool
) -> Array:
    hypotheses, library = as_array(hypotheses, references)
    references, _ = as_array(references, hypotheses)
    ids = {"references": references, "hypotheses": hypotheses}
    for name, array in ids.items():
        if "int" not in dtype_name(array.dtype):
            raise TypeError(f"bleu: `{name}` is {dtype_name(array.dtype)}, but must be integer token ids")
    if (references.ndim, hypotheses.ndim) != (3, 2) or len(references) != len(hypotheses):
        raise ValueError(
            f"bleu: `references` has shape {tuple(references.shape)} and `hypotheses` "
            f"{tuple(hypotheses.shape)}, but they must be (batch, references, length) and (batch, length)"
        )
    pad_id = number("bleu: `pad_id`", pad_id, int, -(2**63), 2**63 - 1)
    if 0 in (*references.shape, *hypotheses.shape):
        return library.full(hypotheses, (1 if corpus else len(hypotheses),), 0, "float64")
    dtype = "int32" if {dtype_name(array.dtype) for array in ids.values()} == {"int32"} else "int64"
    return _BLEU(
        cast(references, dtype),
        cast(hypotheses, dtype),
        pad_id=str(int(pad_id)),
        smoothing=smoothing,
        weights=json.dumps([repr(float(weight)) for weight in weights]),
        corpus=corpus,
    )


def sentence_bleu(
    references: Any, hypotheses: Any, *, pad_id: int, smoothing: int = 0, weights: Sequence[float] = _BLEU_4
) -> Array:
    """The score of each hypothesis, as float64 of shape `(batch,)`.

    Args:
        references: `(batch, references, length)`. One that is all padding is left out.
        hypotheses: `(batch, length)`, where the length may be another.
        pad_id: The id that is no token, wherever it stands.
        smoothing: The number of the method in NLTK's `SmoothingFunction`, from 0 to 3.
        weights: One for each order of n-grams, from 1 to at most 16.
    """
    return _scores(references, hypotheses, pad_id, smoothing, weights, corpus=False)


def corpus_bleu(
    references: Any, hypotheses: Any, *, pad_id: int, smoothing: int = 0, weights: Sequence[float] = _BLEU_4
) -> Array:
    """One score from the counts of the whole batch, with no axes. See `sentence_bleu`."""
    return _scores(references, hypotheses, pad_id, smoothing, weights, corpus=True)[0]
