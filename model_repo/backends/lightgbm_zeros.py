"""LightGBM's `zero_as_missing`, which Treelite reads as if the model had no missing values.

Such a split is rewritten to treat NaN as missing, and its feature's zeros then become NaN.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SPLITS = re.compile(r"^(split_feature=(.*)\n(?:\w+=.*\n)*?decision_type=)(.*)", re.MULTILINE)
# A decision type has a bit for categories, one for the default side, and two for what is missing.
_CATEGORICAL, _MISSING, _ZERO, _NAN = 0b0001, 0b1100, 0b0100, 0b1000
_LEAST = np.float32(1e-35)  # LightGBM counts anything up to this size as zero.


def rewrite(text: str) -> tuple[str, list[int]]:
    """Return the model to give to Treelite, and the features in which zero is missing."""
    missing: dict[int, set[int]] = defaultdict(set)

    def rewrite_tree(found: re.Match[str]) -> str:
        kinds = [int(kind) for kind in found[3].split()]
        for index, feature in enumerate(map(int, found[2].split())):
            kind = _NAN if kinds[index] & _CATEGORICAL else kinds[index] & _MISSING
            missing[feature].add(kind)
            if kind == _ZERO:
                kinds[index] += _NAN - _ZERO
        return found[1] + " ".join(map(str, kinds))

    text = _SPLITS.sub(rewrite_tree, text)
    features = [feature for feature, kinds in missing.items() if _ZERO in kinds]
    if any(_NAN in missing[feature] for feature in features):
        raise ValueError("only some of its trees were trained with zero_as_missing")
    return text, features


def as_missing(rows: NDArray[Any], features: Sequence[int]) -> NDArray[Any]:
    is_listed = np.isin(np.arange(rows.shape[1]), features)
    return np.where(is_listed & (abs(rows) <= _LEAST), rows.dtype.type("nan"), rows)
