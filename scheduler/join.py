"""Where the responses of an ensemble's steps meet: at a later step, or at the ensemble's outputs.

A join pairs the nth response of each stream with the nth of the others, and adds every single
response to each pair. It never drops a response in silence.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
import trio

from tercet.scheduler.messages import Parameters
from tercet.scheduler.tensors import Tensor


class StepResult(msgspec.Struct, frozen=True, gc=False):
    """One response of a step, or the request's inputs, by the ensemble's names for tensors."""

    tensors: Mapping[str, Tensor]
    parameters: Parameters
    missing: Mapping[str, str]  # Why each tensor that it should have is not there.
    single: bool = True  # No other follows from its source, which is not a stream.


def merge(made: Mapping[int, StepResult], sources: Sequence[int]) -> StepResult:
    if len(sources) == 1:
        return made[sources[0]]
    results = [made[source] for source in sources]
    return StepResult(
        {name: tensor for result in results for name, tensor in result.tensors.items()},
        {name: value for result in results for name, value in result.parameters.items()},
        {name: why for result in results for name, why in result.missing.items()},
        all(result.single for result in results),
    )


class UnequalStreams(Exception):
    """The source `shorter` ended after `length` responses, and the source `longer` gave more."""

    def __init__(self, shorter: int, longer: int, length: int) -> None:
        self.shorter, self.longer, self.length = shorter, longer, length


class Join:
    """A channel from each source holds one result, so a slow reader slows its sources."""

    def __init__(self, sources: Iterable[int]) -> None:
        # Results that a source has announced, and that the reader has not yet acted on.
        self.pending = 0
        self._channels = {source: trio.open_memory_channel[StepResult](1) for source in sources}
        self._singles: dict[int, StepResult] = {}
        self._received = 0
        self._length = 0

    async def send(self, source: int, result: StepResult) -> None:
        """This is not a checkpoint while the channel has room."""
        channel, _ = self._channels[source]
        with suppress(trio.BrokenResourceError):  # The reader has met unequal streams.
            try:
                channel.send_nowait(result)
            except trio.WouldBlock:
                await channel.send(result)

    def end(self, source: int) -> None:
        self._channels[source][0].close()

    async def receive(self) -> StepResult | None:
        """Return the next merged result, or None after the last. Raises `UnequalStreams`."""
        if len(self._singles) == len(self._channels):
            return None
        streamed: dict[int, StepResult] = {}
        ended = []
        for source, (_, channel) in self._channels.items():
            if source in self._singles:
                continue
            if (result := await anext(channel, None)) is None:
                ended.append(source)
            else:
                self._received += 1
                (self._singles if result.single else streamed)[source] = result
        if not ended:
            self._length += 1
            results = self._singles | streamed
            if not streamed:  # The reader alone holds the tensors from here on.
                self._singles = dict.fromkeys(results, StepResult({}, {}, {}))
            return merge(results, [*self._channels])
        for _, channel in self._channels.values():
            channel.close()
        if streamed:
            raise UnequalStreams(ended[0], next(iter(streamed)), self._length)
        self.acknowledge()
        return None

    def acknowledge(self) -> None:
        """The reader has acted on all that it has received."""
        self.pending -= self._received
        self._received = 0
