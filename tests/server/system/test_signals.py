"""How many of a command's phases a run of signals cancels."""

from signal import SIGINT, SIGTERM

import pytest
import trio

from tercet.server.system.signals import StopSignals


@pytest.mark.parametrize(
    ("second", "gap", "phases"), [(SIGTERM, 0.001, 1), (SIGTERM, 0.2, 2), (SIGINT, 0.001, 2)]
)
async def test_only_a_prompt_repeat_counts_as_the_same_signal(
    second, gap, phases, nursery, autojump_clock
):
    """`timeout` sends SIGTERM to its child, and at once to the child's group too."""
    send, signals = trio.open_memory_channel(2)
    stop = StopSignals(signals)
    nursery.start_soon(stop.run)
    send.send_nowait(SIGTERM)
    await trio.sleep(gap)
    send.send_nowait(second)
    await trio.sleep(1)
    assert sum(stop.cancels(trio.CancelScope()).cancel_called for _ in range(3)) + 1 == phases
