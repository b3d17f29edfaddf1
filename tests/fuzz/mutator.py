"""Parsers in C show atheris no branches, so half the mutations here keep an input's form."""

import random
import re
from contextlib import suppress

import msgspec

_WORD = re.compile(rb'"[^"]*"|[\w.+-]+')
_LINE = re.compile(rb".*\n")
_INTEGERS = [
    sign * 2**bits - less for bits in (0, 8, 31, 63) for sign in (1, -1) for less in (0, 1)
]
_WORDS = [
    *(b"%d" % number for number in (*_INTEGERS, 2**32, 2**64 - 1, 2**64)),
    *b"-0 -0.0 0.5 1e2 1e39 1e308 1e999 5e-324 NaN -Infinity nan inf 1979-05-27".split(),
    *rb'true false null [] [[]] {} "" "\ud800" "\u003a" "\u0000"'.split(),
    *(b"9" * 400, b"[" * 1100),
]
_VALUES = [
    *(number for number in _INTEGERS if number >= -(2**63)),
    *(2**64 - 1, float("nan"), float("inf"), None, True, "", b"", [], {}, {1: 2}),
    *map(
        msgspec.Raw, [b"\x91" * 1100 + b"\0", b"\xa1\xff", b"\xd4\x01\x00", b"\xdd\xff\xff\xff\xff"]
    ),
]


class Mutator:
    def __init__(self, seeds, mutate_bytes):
        self._words = sorted({word for seed in seeds for word in _WORD.findall(seed)})
        self._lines = sorted({line for seed in seeds for line in _LINE.findall(seed)})
        self._mutate_bytes = mutate_bytes

    def __call__(self, data, most, seed):
        chance = random.Random(seed)
        if chance.random() < 0.5:
            return self._mutate_bytes(data, most)
        with suppress(ValueError, RecursionError):  # A link's input: a byte, and MessagePack.
            value = _with_one_changed(msgspec.msgpack.decode(data[1:]), chance)
            return (data[:1] + msgspec.msgpack.encode(value))[:most]
        is_line = bool(self._lines) and chance.random() < 0.3
        if not (found := list((_LINE if is_line else _WORD).finditer(data))):
            return self._mutate_bytes(data, most)
        old, own = chance.choice(found), [b"", *(match[0] for match in found)]
        new = chance.choice(
            chance.choice([own, self._lines] if is_line else [own, self._words, _WORDS])
        )
        kept = old[0] if is_line and chance.random() < 0.5 else b""
        return (data[: old.start()] + new + kept + data[old.end() :])[:most]


def _with_one_changed(value, chance):
    if not (value and isinstance(value, list | dict)) or chance.random() < 0.1:
        return chance.choice(_VALUES)
    if isinstance(value, list) and chance.random() < 0.1:
        return chance.choice([value[:-1], [*value, chance.choice(_VALUES)]])
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = _with_one_changed(value[key], chance)
    return value
