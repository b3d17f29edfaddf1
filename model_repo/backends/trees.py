"""Triton's `fil` backend: XGBoost, LightGBM and Treelite models, on Treelite's CPU predictor."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends import completion
from tercet.model_repo.backends.arrays import Arrays
from tercet.model_repo.backends.joined import JoinedBackend
from tercet.model_repo.backends.parameters import (
    boolean_parameter,
    text_parameter,
    unused_parameters,
    whole_parameter,
)
from tercet.model_repo.backends.table import BACKENDS
from tercet.model_repo.host.backend import model_dims, model_file, when_all_cancelled
from tercet.model_repo.host.session import Session, Work
from tercet.model_repo.ipc import link
from tercet.model_repo.ipc.problems import LoadError, Problem, config_error
from tercet.scheduler.errors import Code, InferenceError

try:
    import treelite
except ModuleNotFoundError:
    _HINT = "in Tercet's checkout: pip install '.[trees]'"
    raise LoadError(Problem("Treelite is not installed", _HINT)) from None

INPUT, OUTPUT = "input__0", "output__0"
_PARAMETERS = (
    "model_type",
    "is_classifier",
    "output_class",
    "predict_proba",
    "threshold",
    "cpu_nthread",
    "xgboost_allow_unknown_field",
)
_DEFAULT_BATCH_SIZE = 32768
_WALKS_BETWEEN_CHECKS = 1 << 20  # A walk takes one row through one tree.
_FEWEST_ROWS = 256  # Treelite gives each of its threads whole rows.


class TreesBackend(JoinedBackend):
    def describe(self) -> link.Described:
        config = self.config
        self._model = _open(config, model_file(self.load))
        # The old name wins if both are given, as in Triton.
        flag = "output_class" if "output_class" in config["parameters"] else "is_classifier"
        self._probabilities = boolean_parameter(config, "predict_proba")
        self._labels = boolean_parameter(config, flag) and not self._probabilities
        self._threshold = _threshold(config)
        all_cores = text_parameter(config, "cpu_nthread") == "-1"
        self._threads = 0 if all_cores else whole_parameter(config, "cpu_nthread")
        self._rows = max(_FEWEST_ROWS, _WALKS_BETWEEN_CHECKS // max(1, self._model.num_tree))
        self._both_classes = False
        self._complete()
        notes = unused_parameters(config, _PARAMETERS)
        for index, group in enumerate(config["instance_group"]):
            if group["kind"] == "KIND_GPU":
                message = "KIND_GPU has no effect, as tree models run on the CPU"
                notes.append(Problem(message, field=("instance_group", index, "kind")))
        return link.Described(config, notes=notes)

    def compute(self, session: Session, works: list[Work], inputs: Arrays) -> Arrays:
        rows, features = inputs[INPUT], self._model.num_feature
        if rows.shape[-1] != features:  # Treelite would pad the rows with NaN.
            raise InferenceError(
                f"input '{INPUT}' for model '{self.config['name']}' has {rows.shape[-1]} "
                f"features, but the model takes {features}"
            )
        rows = rows.reshape(-1, features)
        abandoned = threading.Event()
        when_all_cancelled(session, works, abandoned.set)
        result = np.empty((len(rows), self._width), self._dtype)
        for start in range(0, len(rows), self._rows):
            if abandoned.is_set():
                raise InferenceError("cancelled", Code.CANCELLED)
            result[start : start + self._rows] = self._predict(rows[start : start + self._rows])
        return {OUTPUT: result[:, 0] if self._width == 1 else result}  # Triton drops a 1 too.

    def _predict(self, rows: NDArray[Any]) -> NDArray[Any]:
        scores: NDArray[Any] = treelite.gtil.predict(self._model, rows, nthread=self._threads)
        if self._labels:
            is_binary = scores.shape[-1] == 1
            scores = scores > self._threshold if is_binary else scores.argmax(-1)
        scores = scores.reshape(len(rows), -1)
        return np.hstack([1 - scores, scores]) if self._both_classes else scores

    def _complete(self) -> None:
        """Check the config's two tensors against the model, and add those that it leaves out."""
        config, features = self.config, self._model.num_feature
        if not (config["input"] or config["max_batch_size"]) and self.load.auto_complete:
            config["max_batch_size"] = _DEFAULT_BATCH_SIZE  # Rows never depend on each other.
        completion.complete_batching(self.load, can_batch=True)
        self._width = self._predict(np.zeros((1, features), np.float32)).size
        if self._probabilities and self._width == 1:
            self._both_classes = any(model_dims(y)[-1:] == [2] for y in config["output"])
            self._width += self._both_classes
        inputs = self._check("input", INPUT, features)
        completion.add_entries(self.load, inputs, self._check("output", OUTPUT, self._width))
        self._dtype = np.float64 if config["output"][0]["data_type"] == "TYPE_FP64" else np.float32

    def _check(self, kind: str, name: str, width: int) -> list[link.Config]:
        """Check the config's inputs or its outputs, and return any that it lacks."""
        config = self.config
        for index, tensor in enumerate(config[kind]):
            if tensor["name"] != name:
                hint = f"a tree model's only {kind} is {name}"
                if tensor["name"] == "treeshap_output":
                    hint = "remove it, and compute Shapley values in a Python model"
                message = f"unexpected inference {kind} '{tensor['name']}'"
                raise config_error(message, kind, index, hint=hint)
            datatype = "FP64" if tensor["data_type"] == "TYPE_FP64" else "FP32"
            found = completion.config_entry(config, name, datatype, (-1, width))
            # Triton answers with the shape [rows] however the config spells a width of 1.
            is_flat = kind == "output" and width == 1 and math.prod(model_dims(tensor)) in (1, -1)
            completion.check_entry(config, kind, index, found, any_shape=is_flat)
        return [] if config[kind] else [completion.config_entry(config, name, "FP32", (-1, width))]


def _open(config: link.Config, path: Path) -> Any:
    formats = BACKENDS["fil"].formats
    types = [format.model_type for format in formats]
    usual = (f.model_type for f in formats if Path(f.filename).suffix == path.suffix)
    model_type = text_parameter(config, "model_type") or next(usual, "xgboost")
    if model_type not in types:
        message = f"{model_type} not recognized as a valid serialization format"
        raise config_error(message, "parameters", "model_type", hint=f"use {', '.join(types)}")
    lenient = boolean_parameter(config, "xgboost_allow_unknown_field")
    try:
        if model_type == "lightgbm":
            return treelite.frontend.load_lightgbm_model(path)
        if model_type == "treelite_checkpoint":
            return treelite.Model.deserialize(path)
        if model_type == "xgboost_json":
            text = path.read_text("utf-8-sig")
            return treelite.frontend.from_xgboost_json(text, allow_unknown_field=lenient)
        # XGBoost once saved xgboost.model in a binary format, and now saves it as UBJSON.
        with path.open("rb") as file:
            if model_type == "xgboost" and file.read(1) != b"{":
                return treelite.frontend.load_xgboost_model_legacy_binary(path)
        return treelite.frontend.load_xgboost_model(
            path, format_choice="inspect", allow_unknown_field=lenient
        )
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]  # A C++ stack trace may follow.
        hint = "check `model_type`, and that the file is whole, and not a Git LFS pointer"
        raise LoadError(
            Problem(f"cannot read it as {model_type}: {reason}", hint, str(path))
        ) from None


def _threshold(config: link.Config) -> float:
    text = text_parameter(config, "threshold") or "0.5"
    try:
        threshold = float(text)
    except ValueError:
        threshold = math.nan
    if not math.isfinite(threshold):
        message = f"parameter 'threshold' must be a number; got {text!r}"
        raise config_error(message, "parameters", "threshold")
    return threshold
