"""Run one target under atheris, which ends the process: `NAME FOLDER LIBFUZZER_FLAG...`."""

import sys
import warnings
from pathlib import Path

import atheris

from tests.fuzz.mutator import Mutator

with atheris.instrument_imports(include=["tercet", "h11", "hpack", "tomllib"]):
    from tests.fuzz.support import short_is_large
    from tests.fuzz.targets import TARGETS


def main():
    name, folder, *flags = sys.argv[1:]
    target = TARGETS[name]
    with short_is_large():
        seeds = list(target.seeds())
        for number, seed in enumerate(seeds):
            Path(folder, f"seed-{number}").write_bytes(seed)
        warnings.simplefilter("error")
        # `Fuzz` replaces `Mutate`, so it must be looked up late.
        mutator = Mutator(seeds, lambda data, most: atheris.Mutate(data, most))
        atheris.Setup([name, folder, *flags], target.check, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
