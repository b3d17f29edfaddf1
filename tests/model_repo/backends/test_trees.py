"""The `fil` backend gives XGBoost's and LightGBM's own answers, from the files that they save."""

import lightgbm
import numpy as np
import pytest
import treelite
import xgboost

from tercet.model_repo.ipc.problems import LoadError
from tercet.scheduler.errors import InferenceError
from tests.support.http import given
from tests.support.in_process import Loaded
from tests.support.repos import parameter, tensor, write_model
from tests.support.server import serve

X = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
Y = {1: X[:, 0] * 2 + X[:, 1], 2: X[:, 0] > X[:, 1], 3: X[:, :3].argmax(1)}
X[::7, 2] = np.nan
FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*Saving model in the UBJSON format")


def train(file, classes):
    """Save a regressor, or a classifier of 2 or 3 classes, and return its own predictions for X."""
    options = {"nthread": 1} | ({"num_class": 3} if classes == 3 else {})
    if file.suffix == ".txt":
        options |= {"objective": ["regression", "binary", "multiclass"][classes - 1], "verbose": -1}
        booster = lightgbm.train(options, lightgbm.Dataset(X, Y[classes]), 5)
        booster.save_model(file)
        return booster.predict(X, num_threads=1)
    options["objective"] = ["reg:squarederror", "binary:logistic", "multi:softprob"][classes - 1]
    booster = xgboost.train(options, xgboost.DMatrix(X, Y[classes], nthread=1), 5)
    if file.suffix == ".tl":
        treelite.frontend.from_xgboost(booster).serialize(file)
    else:
        booster.save_model(file)
    return booster.inplace_predict(X)


def config(width=1, features=4, **parameters):
    text = 'backend: "fil" max_batch_size: 1000\n'
    text += tensor("input", "input__0", dims=features) + tensor("output", "output__0", dims=width)
    return text + "".join(parameter(*item) for item in ({"cpu_nthread": 1} | parameters).items())


def load(root, text, classes=2, file="xgboost.json"):
    expected = train(write_model(root, "m", text) / file, classes)
    return Loaded(root / "m"), expected


def answer(model):
    return model({"input__0": X})["output__0"]


@pytest.mark.parametrize("model_type", FILES)
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_each_format_gives_the_frameworks_scores(tmp_path, model_type, classes):
    text = config(3 if classes == 3 else 1, model_type=model_type, predict_proba=classes > 1)
    model, expected = load(tmp_path, text, classes, FILES[model_type])
    np.testing.assert_allclose(answer(model), expected, atol=1e-6, strict=False)
    assert (answer(model).shape, answer(model).dtype) == (expected.shape, np.float32)


@pytest.mark.parametrize("flag", ["is_classifier", "output_class"])
@pytest.mark.parametrize("file", ["xgboost.json", "model.txt"])
def test_a_classifier_gives_its_classes(tmp_path, flag, file):
    model, scores = load(tmp_path / "2", config(threshold=0.3, **{flag: "true"}), 2, file)
    assert answer(model).tolist() == (scores > 0.3).tolist() != (scores > 0.5).tolist()
    model, scores = load(tmp_path / "3", config(**{flag: "true"}), 3, file)
    assert answer(model).tolist() == scores.argmax(1).tolist()


def test_a_binary_classifier_gives_two_columns_if_the_config_has_two(tmp_path):
    model, scores = load(tmp_path, config(2, is_classifier="true", predict_proba="true"))
    np.testing.assert_allclose(answer(model), np.c_[1 - scores, scores], atol=1e-6)


@pytest.mark.parametrize("file", FILES.values())
def test_the_file_alone_is_enough(tmp_path, file):
    model, expected = load(tmp_path, None, 3, file)
    assert model.spec.inputs["input__0"].shape == (-1, 4)
    assert model.spec.outputs["output__0"].shape == (-1, 3)
    assert model.spec.batching is not None
    np.testing.assert_allclose(answer(model), expected, atol=1e-6)


@pytest.mark.parametrize("file", ["model.txt", "xgboost.json"])
@pytest.mark.parametrize("mark", ["", "\N{BYTE ORDER MARK}"])
def test_a_text_file_as_windows_saves_it(tmp_path, file, mark):
    expected = train(path := write_model(tmp_path, "m", config()) / file, 1)
    path.write_text(mark + path.read_text() + "\n", newline="\r\n")
    np.testing.assert_allclose(answer(Loaded(tmp_path / "m")), expected, atol=1e-6)


@pytest.mark.parametrize("categorical", [[], [3]])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lightgbm_may_take_zero_as_missing(tmp_path, categorical, newline):
    rows = X.round()
    rows[:, 3], rows[::11, 0], rows[::13, 0] = abs(rows[:, 3]), np.nan, 1e-36
    target = (rows[:, 0] == 0) * 5 + (rows[:, 0] > 1) * 5 + (rows[:, 3] == 0) + rows[:, 1]
    options = {"zero_as_missing": True, "verbose": -1, "nthread": 1, "min_data_per_group": 5}
    data = lightgbm.Dataset(rows, target, categorical_feature=categorical)
    booster = lightgbm.train(options, data, 5)
    path = write_model(tmp_path, "m", config()) / "model.txt"
    path.write_text(booster.model_to_string(), newline=newline)
    found = Loaded(tmp_path / "m")({"input__0": rows})["output__0"]
    np.testing.assert_allclose(found, booster.predict(rows, num_threads=1), atol=1e-6)


@pytest.mark.parametrize("file", ["xgboost.json", "xgboost.ubj"])
def test_trees_after_the_best_round_get_a_note(tmp_path, file):
    data, held_out = (xgboost.DMatrix(X, sign * Y[1], nthread=1) for sign in (1, -1))
    stopping = {"evals": [(held_out, "test")], "early_stopping_rounds": 2, "verbose_eval": 0}
    booster = xgboost.train({"nthread": 1}, data, 9, **stopping)
    booster.save_model(path := write_model(tmp_path, "m", config()) / file)
    (note,) = Loaded(tmp_path / "m").notes
    assert "early stopping chose the first 1 rounds" in note
    booster[:1].save_model(path)
    model = Loaded(tmp_path / "m")
    assert model.notes == []
    expected = booster.inplace_predict(X, iteration_range=(0, booster.best_iteration + 1))
    np.testing.assert_allclose(answer(model), expected, atol=1e-6)


def test_a_linear_model_is_refused_with_the_way_forward(tmp_path):
    booster = xgboost.train({"booster": "gblinear", "nthread": 1}, xgboost.DMatrix(X, Y[1]), 1)
    booster.save_model(write_model(tmp_path, "m", config()) / "xgboost.json")
    with pytest.raises(LoadError, match="serve it with a Python model"):
        Loaded(tmp_path / "m")


@pytest.mark.parametrize(
    ("text", "expected"),
    [(config(1), "set `is_classifier`"), (config(3, is_classifier="true"), "set `predict_proba`")],
)
def test_a_mix_up_of_classes_and_scores_names_the_parameter(tmp_path, text, expected):
    with pytest.raises(LoadError, match=expected):
        load(tmp_path, text, 3)


@pytest.mark.parametrize(("flag", "classes", "notes"), [(0, 2, 1), (1, 3, 1), (1, 2, 0)])
def test_a_threshold_that_is_not_used_gets_a_note(tmp_path, flag, classes, notes):
    model, _ = load(tmp_path, config(threshold=0.3, is_classifier=flag), classes)
    assert model.notes == ["parameter 'threshold' has no effect"] * notes


def test_what_tunes_a_gpu_gets_a_note(tmp_path):
    text = config(storage_type="AUTO", chunk_size=4) + "instance_group { kind: KIND_GPU }"
    assert sorted(load(tmp_path, text)[0].notes) == [
        "KIND_GPU has no effect, as tree models run on the CPU",
        "parameter 'chunk_size' has no effect",
        "parameter 'storage_type' has no effect",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (config(features=3), r"pbtxt:2: .*expects dims \[4\]"),
        (config(width=3), r"pbtxt:3: .*expects dims \[1\]"),
        (config().replace("input__0", "x"), "only input is input__0"),
        (config() + tensor("output", "treeshap_output"), "Shapley values"),
        (config(threshold="half"), "must be a number"),
        (config(model_type="catboost"), "catboost not recognized"),
        (
            config(model_type="treelite_checkpoint") + 'default_model_filename: "xgboost.json"',
            "cannot read it as treelite_checkpoint",
        ),
        (
            config(model_type="lightgbm") + 'default_model_filename: "xgboost.json"',
            "cannot read it as lightgbm",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, text, expected):
    with pytest.raises(LoadError, match=expected):
        load(tmp_path, text)


def test_a_row_that_is_too_short_is_refused(tmp_path):
    with pytest.raises(InferenceError, match="has 3 features, but the model takes 4"):
        load(tmp_path, config(features=-1))[0]({"input__0": X[:, :3]})


def test_a_cancel_stops_a_large_batch(tmp_path, monkeypatch):
    model, expected = load(tmp_path, config())
    many, predict, sizes = np.tile(X, (2000, 1)), treelite.gtil.predict, []
    whole = model({"input__0": many})["output__0"]
    np.testing.assert_allclose(whole, np.tile(expected, 2000), atol=1e-6)

    def cancelling(forest, rows, **options):
        sizes.append(len(rows))
        model.cancel()
        return predict(forest, rows, **options)

    monkeypatch.setattr(treelite.gtil, "predict", cancelling)
    with pytest.raises(InferenceError, match="cancelled"):
        model({"input__0": many})
    assert sum(sizes) < len(many) / 2


def test_it_is_served_in_batches_after_a_warm_up(tmp_path):
    extra = """
    dynamic_batching { preferred_batch_size: 3 max_queue_delay_microseconds: 60000000 }
    model_warmup { batch_size: 2 inputs { key: "input__0"
        value { data_type: TYPE_FP32 dims: 4 zero_data: true } } }
    """
    expected = train(write_model(tmp_path, "m", config() + extra) / "xgboost.ubj", 1)
    with serve(tmp_path) as server:
        bodies = [given("input__0", x.tolist(), shape=x.shape) for x in (X[1:2], X[2:4])]
        pending = [server.http.start("m", {"inputs": [body]}) for body in bodies]
        answers = [value for request in pending for value in request.answer().data()]
        assert server.metric("nv_inference_exec_count") == 1
    assert answers == pytest.approx(expected[1:4], abs=1e-6)
