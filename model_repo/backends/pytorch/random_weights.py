"""Notice that a `model.py` has loaded no weights, and so would answer with its random ones."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode

from tercet.model_repo.ipc.problems import Problem

_KEEP_VALUES = ("__get__", "__getitem__", "requires_grad_", "detach_")
_CONVERSIONS = ("to", "half", "bfloat16", "float", "double", "cuda")


class RandomWeights(TorchFunctionMode):
    """While it is entered, this tracks the memory whose last write drew random numbers."""

    def __init__(self) -> None:
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        written = args[0] if name == "__setitem__" else result
        if (storage := _storage(written)) is not None:
            is_copy = name in _CONVERSIONS and bool(args) and _storage(args[0]) in self._random
            is_padding = name in ("fill_", "zero_") and written.nbytes < storage.nbytes()
            if is_copy or not torch.equal(before, torch.get_rng_state()):
                self._random.add(storage)
            elif name.endswith("_") and name not in _KEEP_VALUES and not is_padding:
                self._random.discard(storage)
        return result

    def check(self, model: torch.nn.Module, weights: Path) -> list[Problem]:
        """Return a note if any weights are random. Triton serves such a model, and so do we."""
        random = [n for n, value in model.named_parameters() if _storage(value) in self._random]
        if not random:
            return []
        message = f"'{random[0]}' has random weights, as there is no {weights.name} in its folder"
        hint = f"save the trained ones with torch.save(model.state_dict(), {weights.name!r})"
        return [Problem(message, hint, str(weights.with_suffix(".py")))]


def _storage(value: Any) -> torch.UntypedStorage | None:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage() if is_plain else None
