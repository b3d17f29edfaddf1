"""Run one target under atheris, which ends the process: `NAME FOLDER LIBFUZZER_FLAG...`."""

import random
import re
import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tercet", "jh2", "h11", "tomllib"]):
    from tests.fuzz.support import short_is_large
    from tests.fuzz.targets import TARGETS

_WORD = re.compile(rb'"[^"]*"|[\w.+-]+')
_EDGES = [
    *(
        b"%d" % (sign * 2**bits + off)
        for bits in (0, 8, 31, 32, 63, 64)
        for sign in (1, -1)
        for off in (0, -1)
    ),
    *b"0 -0 -0.0 0.5 1e2 1e39 1e308 1e999 5e-324 NaN -Infinity nan inf".split(),
    *b'true null [] [[]] {} ""'.split(),
    *(rb'"\ud800"', rb'"\u003a"', rb'"\u0000"', b"9" * 400, b"[" * 1100, b"1979-05-27"),
]


def main():
    name, folder, *flags = sys.argv[1:]
    target, corpus = TARGETS[name], Path(folder)

    def mutate(data, most, seed):
        """Parsers in C show atheris no branches, so half the time swap a word or a line."""
        chance = random.Random(seed)
        found = list((_WORD if chance.random() < 0.8 else re.compile(rb".*\n")).finditer(data))
        if not found or chance.random() < 0.5:
            return atheris.Mutate(data, most)
        start, end = chance.choice(found).span()
        word = chance.choice(
            [chance.choice(each) for each in (words, _EDGES, [*(m[0] for m in found), b""])]
        )
        return (data[:start] + word + data[end:])[:most]

    with short_is_large():
        seeds = list(target.seeds())
        words = sorted({word for seed in seeds for word in _WORD.findall(seed)})
        for number, seed in enumerate(seeds):
            (corpus / f"seed-{number}").write_bytes(seed)
        warnings.simplefilter("error")
        atheris.Setup([name, folder, *flags], target.check, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
