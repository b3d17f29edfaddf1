"""Choose ranges for the inputs that were given none.

Metadata does not say what a number means, and it may be seconds to sleep or chunks to send. So the
range starts at -1 to 1, and doubles for as long as the largest values are answered cheaply.
"""

from collections.abc import Mapping
from dataclasses import replace

import trio

from tercet.server.client.interface import Interface
from tercet.server.lab.strategies import Range, fit
from tercet.server.lab.stress.checks import Outcome
from tercet.server.lab.stress.client import StressError
from tercet.server.lab.stress.player import Player
from tercet.server.lab.stress.scenario import ScenarioSpace
from tercet.server.lab.stress.search import Finding

Given = Mapping[str | None, Range]  # None stands for every other input.

WIDEST = 1024
_CHEAP_SECONDS = 0.5
_CHEAP_ELEMENTS = 1 << 20


def ranges_for(interface: Interface, given: Given, limit: int) -> dict[str, Range]:
    """Return each numeric input's range. Raises `StressError` if a given one is wrong."""
    numeric = {s.name: s for s in interface.inputs if s.datatype not in ("BOOL", "BYTES")}
    for name in given:
        if name is not None and name not in numeric:
            message = f"the model has no numeric input {name!r}; it has {list(numeric)}"
            raise StressError(f"--range: {message}")
    try:
        return {
            name: fit(spec, given.get(name) or given.get(None) or (-limit, limit))
            for name, spec in numeric.items()
        }
    except ValueError as error:
        raise StressError(f"--range: {error}") from None


async def widen(
    player: Player, space: ScenarioSpace, given: Given, seconds: float, usual: float
) -> tuple[int, Finding | None]:
    """Find the limit for numbers. Return it, and any fault that was met on the way.

    This takes about `seconds` at most. `usual` is how long the plainest request took.
    """
    cheap = min(_CHEAP_SECONDS + usual, player.timeout / 4)
    end, limit, first = trio.current_time() + seconds, 1, None
    for trying in (2**power for power in range(WIDEST.bit_length())):
        if trio.current_time() > end:
            break
        wider = replace(space, ranges=ranges_for(space.interface, given, trying))
        scenario = (wider.plain(trying),)
        elements, verified = player.elements, player.outcomes[Outcome.VERIFIED]
        # Numbers half as large were answered quickly, so if these get no answer, it is a hang.
        in_time = trio.current_time() + cheap
        if fault := await player.call(scenario, in_time):
            return trying, Finding(scenario, fault, "it may not be the smallest")
        is_slow = trio.current_time() > in_time
        elements = player.elements - elements
        first = elements if first is None else first
        is_large = elements > max(first, _CHEAP_ELEMENTS)
        if is_slow or is_large or player.outcomes[Outcome.VERIFIED] == verified:
            break
        limit = trying
    return limit, None
