"""The proxy through which a site reaches its coordinator."""

import ipaddress
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.request import getproxies, proxy_bypass

import httpx

from fedtemper.deploy.credentials import split_address
from fedtemper.errors import UsageError
from fedtemper.host import set_environment


def find_proxy(address: str) -> str | None:
    """Return the proxy URL for HTTPS to `address` (HOST:PORT), or None for a direct connection."""
    proxies, (host, _) = getproxies(), split_address(address)
    for entry in re.split(r"[,\s]+", proxies.get("no", "")):
        with suppress(ValueError):  # the host or the entry is a name
            if ipaddress.ip_address(host) in ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False):
                return None
        if entry == "*" or (entry.startswith("*.") and host.endswith(entry[1:])):
            return None
    return None if proxy_bypass(address) else proxies.get("https") or proxies.get("all")


@contextmanager
def isolate_proxy_variables(address: str) -> Iterator[None]:
    """Show an httpx client that is created in this context only the proxy for `address`.

    httpx parses every proxy variable, and fails on common values such as an IPv6 range in NO_PROXY.
    """
    proxy = find_proxy(address)
    # An empty lowercase variable hides the uppercase one.
    with set_environment(https_proxy=proxy or "", http_proxy="", all_proxy="", no_proxy="" if proxy else "*"):
        try:
            yield
        except (httpx.InvalidURL, ImportError, ValueError) as error:
            if not proxy:
                raise
            # The message omits the URL, which may hold a password.
            raise UsageError(
                f"The proxy in HTTPS_PROXY or ALL_PROXY cannot be used ({type(error).__name__}). Give it as "
                f"http://HOST:PORT, or add {split_address(address)[0]} to NO_PROXY."
            ) from None
