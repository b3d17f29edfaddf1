import itertools
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tercet.model_repo.host.session import Session
from tercet.model_repo.ipc import framing, link
from tercet.scheduler.messages import Job, Request, Response
from tercet.scheduler.tensors import LARGE, Tensor

TENSORS = (st.binary() | st.binary(min_size=1, max_size=2).map(lambda data: data * LARGE)).map(
    lambda data: Tensor("y", "UINT8", (len(data),), data)
)
REPORTS = st.builds(link.Released, st.integers(1, 2**62)) | st.lists(TENSORS, max_size=3).map(
    lambda outputs: link.Responded(1, Response(outputs))
)


@given(
    st.lists(st.lists(REPORTS, min_size=1, max_size=4), max_size=4),
    st.sets(st.integers(0, 400) | st.integers(0, 4 * LARGE)),
)
def test_frames_survive_any_cutting(frames, cuts):
    data = b"".join(piece for frame in frames for piece in framing.encode(frame))
    reader = framing.Reader(link.Report)
    edges = itertools.pairwise([0, *sorted(cuts), None])
    found = [message for start, end in edges for message in reader.feed(data[start:end])]
    assert found == list(itertools.chain(*frames))


@pytest.fixture
def host():
    """A session whose signal thread never runs, as when a model holds the GIL."""
    (work, far_work), (signals, far_signals) = socket.socketpair(), socket.socketpair()
    with work, far_work, signals, far_signals:
        yield Session(far_work, far_signals), work, signals


def test_a_host_looks_for_cancels_before_each_start(host):
    session, work, signals = host
    framing.send(signals, [link.Cancel(1), link.Cancel(3)])
    assert session.begin(link.Submit([Job(1, Request([]))])) is None
    batch = session.begin(link.Submit([Job(2, Request([])), Job(3, Request([]))]))
    assert [started.job_id for started in batch.works] == [2]
    assert framing.Reader(link.Report).read(work) == [
        link.Released(1),
        link.Released(3),
        link.Finished(1, None),
        link.Started([2]),
    ]
