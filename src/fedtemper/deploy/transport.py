"""The interface of the transport that carries a deployment's messages."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from fedtemper.deploy.protocol import Message


class DisconnectedError(Exception):
    """The connection failed, and a retry may succeed."""


class AlreadyConnectedError(DisconnectedError):
    pass


class CoordinatorTransport(Protocol):
    def list_invited_sites(self) -> list[str]:
        """Return the sites that may currently take part."""

    def get_connections(self) -> dict[str, Any]:
        """Return, for each online site, a value that changes whenever it reconnects."""

    def send(self, messages: dict[str, Message], connections: dict[str, Any]) -> dict[str, str]:
        """Send each site its message, and return the site of each by the message's id."""

    def collect(self, ids: list[str]) -> dict[str, Message | None]:
        """Return the replies that have arrived by the ID of their request, with None for a lost message."""


class SiteTransport(Protocol):
    """Any call may raise `DisconnectedError`."""

    def connect(self) -> AbstractContextManager[None]:
        """Connect for the duration of the block. Reconnecting also requests the current message again."""

    def receive(self, seconds: float) -> Message | None:
        """Wait up to `seconds` for the next message, and return it or None."""

    def send_response(self, message: Message) -> None:
        """Send `message` as the response to the last request."""

    def close_without_deregistering(self) -> None:
        """Stop without deregistering, so that the last response is still delivered."""
