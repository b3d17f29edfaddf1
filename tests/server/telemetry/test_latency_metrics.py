import math
import re
import subprocess

import pytest

from tercet.server.settings.metrics_config import MetricsConfig
from tests.support import repos
from tests.support.http import probe_body
from tests.support.server import TERCET, serve, wait_for

SLEEPER = """
import trio

async def infer(x):
    await trio.sleep(float(x[0]))
    return x
"""
ENDLESS = """
import trio

async def infer(x):
    yield x
    yield x
    await trio.sleep_forever()
"""
TRITONS = "nv_inference_first_response_histogram_ms"


def buckets(family, bounds):
    control = (
        f'metric_identifier {{ family: "{family}" }} histogram_options {{ buckets: {bounds} }}'
    )
    return f"model_metrics {{ metric_control {{ {control} }} }}\n"


@pytest.fixture
def root(tmp_path):
    cached = "response_cache { enable: true }"
    repos.write_model(tmp_path, "sleeper", repos.X_TO_Y + cached, SLEEPER)
    config = repos.X_TO_Y + repos.DECOUPLED + buckets(TRITONS, [1, 2.5])
    repos.write_model(tmp_path, "endless", config, ENDLESS)
    return tmp_path


def test_latency_histograms_need_no_flag(root):
    with serve(root) as server:
        for _ in range(3):
            assert server.http.infer("sleeper", probe_body(x=[0.06])).status == 200
        for part in ("request_duration", "queue_duration", "compute_duration", "first_response"):
            name = f"tercet_{part}_seconds"
            assert server.metric(f"{name}_bucket", model="sleeper", le="300") == 3
            assert server.metric(f"{name}_count", model="sleeper") == 3
        assert server.metric("tercet_compute_duration_seconds_bucket", le="+Inf") == 3
        assert server.metric("tercet_request_duration_seconds_bucket", le="0.05") == 0
        total = server.metric("tercet_request_duration_seconds_sum") * 1e6
        assert server.metric("nv_inference_request_duration_us") == pytest.approx(total, abs=1)

        stream = server.http.start("endless", probe_body(), route="infer_stream")
        wait_for(lambda: server.metric("tercet_first_response_seconds_count", model="endless"))
        stream.hang_up()
        server.wait_live(0)
        assert server.metric("tercet_first_response_seconds_count", model="endless") == 1
        assert server.metric("tercet_request_duration_seconds_count", model="endless") == 0
        assert not {"summary", TRITONS} & set(server.metrics_text().split())


def test_tritons_summaries_and_histogram(root):
    settings = "summary_latencies=true histogram_latencies=true counter_latencies=false"
    flags = [f"--metrics-config={s}" for s in (*settings.split(), "summary_quantiles=0:0,1:0.1")]
    with serve(root, "--response-cache-byte-size=100000", *flags) as server:
        for _ in range(3):  # The cache answers all but the first.
            assert server.http.infer("sleeper", probe_body(x=[0.11])).status == 200

        def of(name, **labels):
            return server.metric(name, model="sleeper", **labels)

        parts = ("request", "queue", "compute_input", "compute_infer", "compute_output")
        assert [of(f"nv_inference_{part}_summary_us_count") for part in parts] == [3, 3, 1, 1, 1]
        assert [of(f"nv_cache_{k}_summary_per_model_count") for k in ("hit", "miss")] == [2, 1]
        assert of("nv_cache_hit_summary_per_model", quantile="1") > 0
        name = "nv_inference_compute_infer_summary_us"
        assert of(name, quantile="0") == pytest.approx(of(f"{name}_sum"), rel=0.011)
        assert of("nv_inference_request_summary_us", quantile="1") > 108_000
        assert math.isnan(server.metric(name, model="endless", quantile="1"))
        assert of(f"{TRITONS}_bucket", le="100") <= 2 < of(f"{TRITONS}_count")
        assert "_duration_us" not in server.metrics_text()
        own = re.findall(rf'{TRITONS}_bucket{{le="([^"]+)",model="endless"', server.metrics_text())
        assert own == ["1", "2.5", "+Inf"]


def test_buckets_that_cannot_be_used_are_named(tmp_path):
    repos.write_model(tmp_path, "falling", repos.X_TO_Y + buckets(TRITONS, [2, 1]), SLEEPER)
    repos.write_model(tmp_path, "other", repos.X_TO_Y + buckets("nv_other", [1]), SLEEPER)
    result = subprocess.run([*TERCET, "check", tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert "must be finite, and must rise" in result.stdout + result.stderr
    assert "no effect on the family 'nv_other'" in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("summaries=true", "unknown setting 'summaries'"),
        ("summary_latencies", "true or false"),
        *((f"summary_quantiles={q}", "QUANTILE:ERROR") for q in ("", "0.5", "99:0.1", "nan:0")),
    ],
)
def test_a_wrong_setting_is_named(entry, message):
    with pytest.raises(ValueError, match=message):
        MetricsConfig.parse([entry])


def test_quantiles_may_keep_their_quotes():
    config = MetricsConfig.parse(['summary_quantiles="0.5:0.05, 0.9:0.01"'])
    assert config.summary_quantiles == (0.5, 0.9)
