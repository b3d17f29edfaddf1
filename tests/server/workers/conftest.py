import re

import pytest

from tests.server.workers.support import front_end
from tests.support.repos import write_chain


@pytest.fixture
def name(request):
    """A name for a model or a request that no other test uses."""
    return re.sub(r"\W", "_", request.node.name)


@pytest.fixture(scope="package")
def front(tmp_path_factory):
    """One front end for most tests, whose whole history is checked at the end."""
    root = tmp_path_factory.mktemp("front")
    write_chain(root, "own", "first", "second")
    flags = (f"--event-log={root / 'events'}", f"--worker-max-message-size={16 << 20}")
    with front_end(root, "--model-control-mode=explicit", "--load-model=*", *flags) as server:
        server.root = root
        yield server
        server.wait_live(0)
        server.stop_and_trace(root / "events")


@pytest.fixture(scope="package")
def hasty():
    """A second front end, which soon gives up on a silent worker."""
    with front_end("--worker-timeout-secs=1.5", "--routing=round_robin") as server:
        yield server
