"""Triton's `fil` backend: XGBoost, LightGBM and Treelite models, on Treelite's CPU predictor."""

import math
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tercet.model_repo.backends import completion, lightgbm_zeros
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
_BEST_ROUND = re.compile(rb'best_iteration(?:":\s*"|SL.{8})(\d{1,9})', re.DOTALL)  # JSON or UBJSON


class TreesBackend(JoinedBackend):
    def describe(self) -> link.Described:
        config = self.config
        self._model, self._zero_is_missing = _open(config, model_file(self.load))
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
        if self._threshold != 0.5 and not self._is_binary:
            message = "parameter 'threshold' has no effect"
            hint = "it needs `is_classifier`, no `predict_proba`, and a model with one score"
            notes.append(Problem(message, hint, field=("parameters", "threshold")))
        notes += _early_stopping(model_file(self.load), self._model.num_tree, self._scores_per_row)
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

    def _scores(self, rows: NDArray[Any]) -> NDArray[Any]:
        if self._zero_is_missing:
            rows = lightgbm_zeros.as_missing(rows, self._zero_is_missing)
        scores: NDArray[Any] = treelite.gtil.predict(self._model, rows, nthread=self._threads)
        return scores

    def _predict(self, rows: NDArray[Any]) -> NDArray[Any]:
        scores = self._scores(rows)
        if self._labels:
            scores = scores > self._threshold if self._is_binary else scores.argmax(-1)
        scores = scores.reshape(len(rows), -1)
        return np.hstack([1 - scores, scores]) if self._both_classes else scores

    def _complete(self) -> None:
        """Check the config's two tensors against the model, and add those that it leaves out."""
        config, features = self.config, self._model.num_feature
        if not (config["input"] or config["max_batch_size"]) and self.load.auto_complete:
            config["max_batch_size"] = _DEFAULT_BATCH_SIZE  # Rows never depend on each other.
        completion.complete_batching(self.load, can_batch=True)
        row = np.zeros((1, features), np.float32)
        scores = self._scores(row)
        self._classes, self._scores_per_row = scores.shape[-1], scores.size
        self._is_binary = self._labels and self._classes == 1
        self._width = self._predict(row).size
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
            if kind == "output" and self._classes > 1:
                self._check_classes(index)
            completion.check_entry(config, kind, index, found, any_shape=is_flat)
        return [] if config[kind] else [completion.config_entry(config, name, "FP32", (-1, width))]

    def _check_classes(self, index: int) -> None:
        """Name the parameter to set, if the output's size shows that the config lacks it."""
        size = model_dims(self.config["output"][index])[-1:]
        if size == [self._classes] and self._labels and self._width == 1:
            gives, hint = "the likeliest class", "for each class's score, set `predict_proba`"
        elif size == [1] and not self._labels:
            gives = f"a score for each of {self._classes} classes"
            hint = "for the likeliest class, set `is_classifier`, and leave out `predict_proba`"
        else:
            return
        message = f"output '{OUTPUT}' has dims {size}, but the model gives {gives}"
        raise config_error(message, "output", index, "dims", hint=hint)


def _open(config: link.Config, path: Path) -> tuple[Any, list[int]]:
    """Return the model, and the features in which it takes zero as a missing value."""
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
            return _read_lightgbm(path)
        if model_type == "treelite_checkpoint":
            return treelite.Model.deserialize(path), []
        return _read_xgboost(path, model_type, lenient=lenient), []
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]  # A C++ stack trace may follow.
        reason = re.sub(r"^\[[\d:]+] \S+:\d+: ", "", reason)  # This is a time and a C++ file.
        hint = "check `model_type`, and that the file is whole, and not a Git LFS pointer"
        if _is_unsupported(path):
            hint = "Treelite cannot run this kind of model, so serve it with a Python model"
        raise LoadError(
            Problem(f"cannot read it as {model_type}: {reason}", hint, str(path))
        ) from None


def _read_lightgbm(path: Path) -> tuple[Any, list[int]]:
    text, features = lightgbm_zeros.rewrite(path.read_text("latin-1"))
    if "\nis_linear=1" in text:
        raise ValueError("it has linear trees")
    if not features:
        return treelite.frontend.load_lightgbm_model(path), []
    with tempfile.NamedTemporaryFile("w", encoding="latin-1") as file:
        print(text, file=file, flush=True)
        return treelite.frontend.load_lightgbm_model(file.name), features


def _read_xgboost(path: Path, model_type: str, *, lenient: bool) -> Any:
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


def _early_stopping(path: Path, trees: int, trees_per_round: int) -> list[Problem]:
    """Return a note if XGBoost's scikit-learn classes would leave out some of the trees."""
    with path.open("rb") as file:
        found = _BEST_ROUND.search(file.read(1 << 16))  # The attributes come first.
    if not found or (rounds := int(found[1]) + 1) * trees_per_round >= trees:
        return []
    message = f"all its trees are used, but early stopping chose the first {rounds} rounds"
    hint = f"for the answers of XGBClassifier or XGBRegressor, save get_booster()[:{rounds}]"
    return [Problem(message, hint, str(path))]


def _is_unsupported(path: Path) -> bool:
    return path.is_file() and bool(re.search(rb"gblinear|\nis_linear=1", path.read_bytes()))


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
