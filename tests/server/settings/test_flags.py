"""Values that Triton's flags take, or that a library beneath them would refuse."""

import subprocess

import pytest

from tests.support.server import FREE_PORTS, TERCET, serve

TRACED = "--trace-config=mode=opentelemetry"


def test_log_verbose_takes_a_boolean(tmp_path):
    with serve(tmp_path, "--log-verbose=true") as server:
        assert b'"log_verbose_level":1' in server.http.get("/v2/logging").body


@pytest.mark.parametrize("setting", ["bsp_max_queue_size=100", "bsp_max_export_batch_size=5000"])
def test_a_batch_of_spans_is_cut_to_the_queue(tmp_path, setting):
    with serve(tmp_path, TRACED, f"--trace-config=opentelemetry,{setting}") as server:
        assert b'"trace"' in server.http.get("/v2").body


def test_a_queue_of_no_spans_is_refused():
    flags = [*FREE_PORTS, TRACED, "--trace-config=opentelemetry,bsp_max_queue_size=0"]
    result = subprocess.run([*TERCET, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "'bsp_max_queue_size'" in result.stderr) == (2, True)
