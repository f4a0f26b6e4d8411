"""Flower's SuperLink, as a child that answers only its parent and ends when that does, even if killed."""

import os
import secrets
import sys
import threading
from typing import Any

import uvicorn
from flwr.supercore.corestate import in_memory_corestate
from flwr.superlink.cli.flower_superlink import flower_superlink
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedtemper.deploy.flower import PARENT_HEADER

_YEAR = 365 * 24 * 3600


def _require_password(password: bytes, application: ASGIApp) -> ASGIApp:
    """Wrap `application` to reject requests without `password`, since any local user can reach loopback."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        provided = (
            password if scope["type"] == "lifespan" else Headers(scope=scope).get(PARENT_HEADER, "").encode()
        )
        handler = application if secrets.compare_digest(provided, password) else Response(status_code=403)
        await handler(scope, receive, send)

    return handle_request


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns once the parent's end of the pipe closes
    os._exit(0)


def main() -> None:
    password, serve = sys.stdin.buffer.readline().strip(), uvicorn.run

    def serve_guarded(app: ASGIApp, **options: Any) -> None:
        serve(_require_password(password, app), **options)

    uvicorn.run = serve_guarded  # type: ignore[assignment]
    # Or a coordinator that is suspended for a minute loses its run. This process ends with it anyway.
    in_memory_corestate.HEARTBEAT_DEFAULT_INTERVAL = _YEAR
    if password:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        flower_superlink()


if __name__ == "__main__":
    main()
