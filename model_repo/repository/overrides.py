"""What a load request may bring in place of a model's own config and files."""

from collections.abc import Mapping
from dataclasses import dataclass

from tercet.model_repo.config.folder import is_inside
from tercet.model_repo.ipc.scratch import Scratch
from tercet.model_repo.repository.catalog import Catalog
from tercet.scheduler.errors import Code, InferenceError


@dataclass(frozen=True)
class Override:
    config: str  # This is JSON text.
    files: Scratch | None = None  # It holds the uploaded folder, and is removed with this object.

    def catalog(self, name: str, on_disk: Catalog) -> Catalog:
        return on_disk if self.files is None else Catalog({name: [self.files.path / name]}, [])


def upload(name: str, config: str, files: Mapping[str, bytes | memoryview]) -> Override:
    """Write the files to a folder of their own. This blocks, and may raise `InferenceError`."""
    if "/" in name or name in ("", ".") or not is_inside(name):
        raise InferenceError(f"model name {name!r} must be the name of a folder, and no path")
    for file in files:
        if not is_inside(file):
            raise InferenceError(f"file {file!r} must be a relative path inside the model's folder")
    scratch = Scratch("upload")
    for file, content in files.items():
        try:
            path = scratch.path / name / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise InferenceError(
                f"cannot store {file!r}: {error.strerror}", Code.INTERNAL
            ) from None
    return Override(config, scratch)
