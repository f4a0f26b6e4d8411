"""The only port that is open to the outside. It passes invited sites' calls on, and nothing else."""

import socket
import ssl
import threading
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import httpx
import uvicorn
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedtemper.deploy.credentials import CoordinatorDirectory
from fedtemper.deploy.flower import PARENT_HEADER

_CALLS = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
)
_MAX_REQUEST_BYTES = 16 * 2**20  # Flower cuts arrays into chunks of 5 MiB
NOT_INVITED = 410


def _filter_headers(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name.startswith(("flwr-", "content-type", "accept"))}


def _create_application(
    directory: CoordinatorDirectory, superlink: str, password: str, registered: Callable[[], Iterable[bytes]]
) -> Starlette:
    """Return an ASGI app that forwards the Fleet API calls of `registered` sites to `superlink`."""
    trust = ssl.create_default_context(cafile=directory.authority_file)
    client = httpx.AsyncClient(
        base_url=f"https://{superlink}",
        headers={PARENT_HEADER: password},
        verify=trust,
        timeout=60,
        trust_env=False,
    )

    async def forward(request: Request) -> Response:
        if (call := request.path_params["call"]) not in _CALLS:
            return Response(status_code=404)
        headers = _filter_headers(request.headers.items())
        key = headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "").encode()
        if key not in map(b64encode, registered()):
            return Response(
                status_code=503 if key in map(b64encode, directory.load_site_keys().values()) else NOT_INVITED
            )
        if int(request.headers.get("content-length", _MAX_REQUEST_BYTES)) >= _MAX_REQUEST_BYTES:
            return Response(status_code=413)
        try:
            response = await client.post(f"/v1/fleet/{call}", content=await request.body(), headers=headers)
        except (httpx.TransportError, ClientDisconnect):
            return Response(status_code=502)
        return Response(response.content, response.status_code, _filter_headers(response.headers.items()))

    return Starlette(routes=[Route("/v1/fleet/{call}", forward, methods=["POST"])])


@contextmanager
def run_gateway(
    directory: CoordinatorDirectory,
    listener: socket.socket,
    superlink: str,
    password: str,
    registered: Callable[[], Iterable[bytes]],
) -> Iterator[None]:
    """Serve the gateway over TLS on `listener`, in a thread, for the duration of the block."""
    config = uvicorn.Config(
        _create_application(directory, superlink, password, registered),
        ssl_certfile=directory.certificate_file,
        ssl_keyfile=directory.key_file,
        log_config=None,
        log_level="critical",
        server_header=False,
        timeout_graceful_shutdown=1,
        ws="none",
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
