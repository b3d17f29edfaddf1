"""A real Chromium, for the tests of Tercet's pages."""

import os
import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.server import PATIENCE


@contextmanager
def open_browser(*flags):
    if (chromium := shutil.which("chromium")) is None:
        assert not os.environ.get("TERCET_TEST_NO_SKIPS"), "chromium is not on PATH"
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=flags)) as browser,
    ):
        yield browser
