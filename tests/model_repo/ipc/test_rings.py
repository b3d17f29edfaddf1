"""Large tensors cross between the server and a host in shared memory, which only those two hold."""

import os
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet.model_repo.ipc import framing, link
from tercet.model_repo.ipc.rings import COUNT, RING_SIZE, Rings, new_memory
from tercet.scheduler.messages import Response
from tercet.scheduler.tensors import LARGE, Tensor

NOISE = np.random.default_rng(0).bytes(3 * RING_SIZE)
SIZES = st.sampled_from([0, 5, LARGE - 1, LARGE, 600_001, RING_SIZE, RING_SIZE + 1, 5_000_000])


@contextmanager
def linked():
    """Yields the host's socket and rings, and then the server's."""
    memory = new_memory()
    (work, far_work), (freed, far_freed) = socket.socketpair(), socket.socketpair()
    hosts, ours = Rings(memory, far_freed, is_host=True), Rings(memory, freed, is_host=False)
    os.close(memory)
    work.settimeout(60)
    with work, far_work, freed, far_freed, closing(hosts), closing(ours):
        yield far_work, hosts, work, ours


def responded(*sizes):
    tensors = [Tensor("y", "UINT8", (size,), NOISE[size % 97 :][:size]) for size in sizes]
    return link.Responded(1, Response(tensors))


@settings(max_examples=25)
@given(st.lists(st.lists(SIZES, max_size=3), min_size=1, max_size=5), st.booleans())
def test_tensors_of_any_size_arrive_whole_and_in_order(sizes, writable):
    sent = [message for each in sizes for message in (responded(*each), link.Released(1))]
    with linked() as (far_work, hosts, work, ours), ThreadPoolExecutor(1) as pool:
        sending = pool.submit(framing.send, far_work, sent, hosts)
        reader, found = framing.Reader(link.Report, writable=writable, rings=ours), []
        while len(found) < len(sent):
            found += reader.read(work)
        sending.result()
    assert found == sent


def test_only_a_few_bytes_of_a_large_response_pass_through_the_socket():
    with linked() as (far_work, hosts, work, _):
        framing.send(far_work, [responded(600_000)], hosts)
        assert len(work.recv(1 << 20)) < 100


def test_a_tensor_does_not_change_when_the_ring_is_used_again():
    with linked() as (far_work, hosts, work, ours):
        reader, found = framing.Reader(link.Report, writable=True, rings=ours), []
        for size in range(600_000, 600_008):
            framing.send(far_work, [responded(size)], hosts)
            found += reader.read(work)
    assert found == [responded(size) for size in range(600_000, 600_008)]


@pytest.mark.parametrize("count", [0, LARGE + 1, 2**32 - 1])
def test_a_wrong_count_ends_the_link(count):
    with linked() as (far_work, _, work, ours):
        far_work.sendall(framing.encode([responded(LARGE)])[0] + COUNT.pack(count))
        with pytest.raises(msgspec.DecodeError, match=f"piece of {count} bytes"):
            framing.Reader(link.Report, writable=True, rings=ours).read(work)


def test_a_sender_learns_that_its_receiver_has_gone():
    with linked() as (_, hosts, _, ours):
        pending = deque([NOISE])
        ours.put(pending)
        hosts.socket.close()
        with pytest.raises(ConnectionError):
            ours.put(pending)


def test_the_memory_cannot_shrink_and_is_not_in_dev_shm():
    memory = new_memory()
    try:
        assert str(Path(f"/proc/self/fd/{memory}").readlink()).startswith("/memfd:")
        with pytest.raises(PermissionError):
            os.ftruncate(memory, 0)
    finally:
        os.close(memory)
