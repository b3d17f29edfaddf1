"""Temporary folders do not outlive a killed server for long."""

import tarfile
import venv

from tercet.model_repo.ipc.scratch import Scratch, remove_leftovers
from tests.support.repos import X_TO_Y, parameter, write_identity, write_model
from tests.support.server import check, serve


def test_the_next_server_removes_an_environment_that_a_killed_one_left(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    with tarfile.open(archive := tmp_path / "env.tar", "w") as file:
        file.add(tmp_path / "env", ".")
    config = X_TO_Y + parameter("EXECUTION_ENV_PATH", archive)
    write_model(tmp_path / "models", "m", config, "async def infer(x):\n    return x")
    write_identity(tmp_path / "other", "other")
    (temporary := tmp_path / "tmp").mkdir()
    env = {"TMPDIR": str(temporary)}
    with serve(tmp_path / "models", env=env):
        assert check(tmp_path / "other", env)[0] == 0
    assert list(temporary.glob("*/unpacked/pyvenv.cfg"))  # It was in use, and then left.
    assert check(tmp_path / "other", env)[0] == 0
    assert not list(temporary.iterdir())


def test_nothing_else_is_taken_for_a_leftover(tmp_path):
    live = Scratch("live", tmp_path)
    (mine := tmp_path / "tercet-checkout").mkdir()
    (mine / "work").touch()
    (tmp_path / f"tercet-link{live.path.suffix}").symlink_to(mine)
    before = set(tmp_path.rglob("*"))
    remove_leftovers(tmp_path)
    assert set(tmp_path.rglob("*")) == before
    live.remove()
    assert not live.path.exists()
