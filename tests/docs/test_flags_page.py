"""The reference of flags is what the commands' parsers say."""

from dataclasses import fields

from tercet.server.settings.fields import Settings
from tests.docs import flags


def test_the_page_is_current():
    assert flags.PAGE.read_text() == flags.render(), "run `python -m tests.docs.flags`"


def test_every_setting_has_a_row():
    page = flags.PAGE.read_text()
    for name in {field.name for field in fields(Settings)} - {"notes"}:
        assert f"| `--{name.replace('_', '-')} " in page
