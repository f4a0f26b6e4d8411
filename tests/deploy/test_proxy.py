import os

import httpx
import pytest

from fedtemper import UsageError
from fedtemper.deploy.proxy import find_proxy, isolate_proxy_variables

PROXY = "http://127.0.0.1:3128"


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("no_proxy", "address", "expected"),
    [
        ("localhost,127.0.0.1,::1/128", "hub.example:443", PROXY),
        ("localhost,127.0.0.1,::1/128", "[::1]:443", None),
        ("[::1], 127.0.0.0/8", "127.0.0.9:443", None),
        ("fd00::/8,.example", "hub.example:443", None),
        ("*.example", "hub.example:443", None),
        ("localhost,*", "hub.example:443", None),
        ("<local>;;,other.example:80", "hub.example:443", PROXY),
    ],
)
def test_no_proxy_selects_route_and_never_fails(no_proxy, address, expected, monkeypatch):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1080")
    assert find_proxy(address) == expected
    with isolate_proxy_variables(address), httpx.Client() as client:
        is_direct = client._transport_for_url(httpx.URL(f"https://{address}")) is client._transport
    assert (is_direct, os.environ["NO_PROXY"]) == (expected is None, no_proxy)


def test_unusable_proxy_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://user:secret@127.0.0.1:1080")
    with pytest.raises(UsageError, match="ALL_PROXY") as error, isolate_proxy_variables("hub.example:443"):
        httpx.Client()
    assert "secret" not in str(error.value)
