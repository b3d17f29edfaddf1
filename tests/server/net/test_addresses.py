"""Every kind of address is parsed by the same rules."""

import pytest

from tercet.server.net.addresses import Address, normal_url, parse_url


@pytest.mark.parametrize("text", ["localhost:80", "10.0.0.5:8003", "[::1]:1", "my_host.lan:65535"])
def test_an_address_is_printed_as_it_was_written(text):
    assert str(Address.parse(f" {text}\r\n")) == parse_url(text).netloc == text
    assert normal_url(f"{text}/") == f"http://{text}"


@pytest.mark.parametrize("parse", [Address.parse, parse_url, normal_url])
@pytest.mark.parametrize(
    "text", ["", ":1", "a:0", "a:65536", "a b:1", 'a"b:1', "u@a:1", "a..b:1", "1.2.3.256:1", "::1"]
)
def test_a_bad_address_is_refused(parse, text):
    with pytest.raises(ValueError, match=r"expected|address|not supported|ASCII|Port"):
        parse(text)
