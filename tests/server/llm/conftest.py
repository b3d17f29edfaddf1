import warnings
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.server.llm.servers import Relay, llm, proxy
from tests.support.tiny_llm import write_tiny


@pytest.fixture(scope="package", autouse=True)
def _no_shared_token(tmp_path_factory):
    """The servers sign with the key that they make for themselves."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TERCET_WORKER_TOKEN", "TERCET_API_KEY", "TERCET_SERVER_API_KEY"):
            patch.delenv(name, raising=False)
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _completions_are_welcome():
    """OpenAI's client warns at each use of /v1/completions."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)
        yield


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="package")
def _cluster(model):
    """A proxy and two servers, with a relay on each path. No lease runs out during a test."""
    with ExitStack() as stack:
        to_context, to_generation, for_kv = (stack.enter_context(closing(Relay())) for _ in "123")
        flags = "--max-batch-size=4", "--max-num-tokens=48", "--kv-lease-timeout-secs=600"
        context = stack.enter_context(llm(model, *flags, f"--advertise-url={for_kv.url}"))
        generation = stack.enter_context(llm(model, *flags, "--metrics-port=0", "--log-verbose=1"))
        to_context.port = for_kv.port = context.ready().ports["http"]
        to_generation.port = generation.ready().ports["http"]
        yield SimpleNamespace(
            proxy=stack.enter_context(proxy([to_context], [to_generation])).ready(),
            context=context,
            generation=generation,
            to_context=to_context,
            to_generation=to_generation,
            for_kv=for_kv,
        )


@pytest.fixture
def cluster(_cluster):
    """Each test must leave nothing behind. After one that did, the others fail at once."""
    servers = _cluster.context, _cluster.generation
    assert [server.gauge("requests_live") for server in servers] == [0, 0]
    yield _cluster
    _cluster.proxy.wait_gauge("proxy_requests_live", 0)
    for server in servers:
        server.wait_idle()


@pytest.fixture(params=["generation", "proxy"], ids=["alone", "split"])
def server(request, cluster):
    return getattr(cluster, request.param)


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
