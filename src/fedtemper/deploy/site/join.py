"""`site join`: stays connected, answers messages, and logs all that it sends."""

import hashlib
import json
import math
import time
import traceback
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

from fedtemper.deploy.credentials import Invitation
from fedtemper.deploy.protocol import (
    REQUESTS,
    VERSION,
    Body,
    Done,
    Finish,
    Hello,
    Message,
    Notice,
    RequestRejectedError,
    RunRequest,
)
from fedtemper.deploy.site.handler import SiteHandler
from fedtemper.deploy.transport import AlreadyConnectedError, DisconnectedError, SiteTransport
from fedtemper.errors import FedtemperError, UsageError
from fedtemper.progress import Progress
from fedtemper.tensors import Tensors

_RETRY_INTERVAL_SECONDS = 2
_DELIVERY_SECONDS = 2
_CHECK_TIMEOUT_SECONDS = 15
_TERMINAL_NOTICES = {
    "diverged": "The coordinator has ended the run, since training diverged.",
    "set-up": "The coordinator has ended the run: the sites' data or the settings do not fit together. "
    "Its operator has the details.",
    "late": "This run began before this site was invited. It can take part in the next one, or in "
    "`coordinator evaluate`: join again then.",
    "classes": "This site's class names do not fit the others'. The coordinator's operator has the details.",
    "intensity": "This site's images are on another intensity scale than the others', or have other "
    "channels. The coordinator's operator has the details.",
}


def check(transport: SiteTransport, handler: SiteHandler, progress: Progress) -> None:
    """Connect without taking part, and raise any error that would stop the run."""
    try:
        with transport.connect():
            while _handle_next_message(transport, handler, progress, is_trial=True):
                pass
    except AlreadyConnectedError:  # which the coordinator says only to a site that it has authenticated
        progress.print_note("This invitation is in use, so the run's settings could not be checked.")
    except DisconnectedError as error:
        raise FedtemperError(
            f"The data can be read, but {error}. Is the coordinator serving, and the port open?"
        ) from None


def join(transport: SiteTransport, invitation: Invitation, handler: SiteHandler, progress: Progress) -> None:
    """Respond to the coordinator until the run ends, and reconnect after each disconnection."""
    last_error = ""
    while True:
        try:
            with transport.connect():
                progress.print_note(f"Connected to {invitation.address} as {invitation.name}.")
                last_error = ""
                while _handle_next_message(transport, handler, progress):
                    pass
                transport.close_without_deregistering()
                return
        except DisconnectedError as error:
            if handler.is_finished:
                return
            if str(error) != last_error:
                progress.print_note(f"Not connected: {(last_error := str(error))}. Trying again.")
            time.sleep(_RETRY_INTERVAL_SECONDS)


def _handle_next_message(
    transport: SiteTransport, handler: SiteHandler, progress: Progress, *, is_trial: bool = False
) -> bool:
    """Receive and respond to one message, and return whether more are expected."""
    message = transport.receive(_CHECK_TIMEOUT_SECONDS if is_trial else math.inf)
    if message is None:
        progress.print_note(
            "The coordinator has nothing to ask just now, so its settings could not be checked."
        )
        return False

    def send(response: Message, *, is_last: bool = False) -> None:
        _log(handler.run.path / "sent.jsonl", message, response)
        with suppress(DisconnectedError) if is_last else nullcontext():
            transport.send_response(response)
        if is_last:
            time.sleep(_DELIVERY_SECONDS)

    if message.version != VERSION:
        send(Message("refusal"), is_last=True)
        raise UsageError(
            f"The coordinator runs fedtemper {message.version[:20]!r}, and this is {VERSION!r}. "
            "Install the same."
        )
    try:
        request = _read(message)
        response = _build_response(request, message.payload.tensors, handler, is_trial)
    except Exception as error:
        # An exception's text can hold paths and values that identify patients, so only its kind is sent.
        reasons = {MemoryError: "memory", OSError: "disk"}
        reason = next(
            (word for error_type, word in reasons.items() if isinstance(error, error_type)), "error"
        )
        rejection = Message(
            "refusal", {"reason": error.reason if isinstance(error, RequestRejectedError) else reason}
        )
        send(rejection, is_last=True)
        if (
            isinstance(error, RequestRejectedError) and error.reason == "roster shown"
        ):  # which is what was asked for
            progress.print_note(str(error))
            return False
        if isinstance(error, FedtemperError | OSError):
            raise
        (log := handler.run.path / "error.log").write_text(
            traceback.format_exc(), "utf-8", "backslashreplace"
        )
        raise FedtemperError(f"{type(error).__name__}: {error} (details in {log})") from None
    if response is None:
        return False
    if not isinstance(request, Notice):
        send(response)
        return not isinstance(request, Finish)
    send(response, is_last=request.reason in _TERMINAL_NOTICES)
    if request.reason in _TERMINAL_NOTICES:
        raise FedtemperError(_TERMINAL_NOTICES[request.reason])
    if request.reason == "paused":
        progress.print_note("The coordinator has stopped, and may go on with this run. Waiting for it.")
    elif request.reason == "evaluated":
        handler.end_evaluation()
    return not (is_trial or handler.is_finished)


def _build_response(request: Body, tensors: Tensors, handler: SiteHandler, is_trial: bool) -> Message | None:
    if isinstance(request, Notice):
        return Done().to_message()
    if not is_trial:
        return handler.handle_request(request, tensors)
    assert isinstance(request, Hello | RunRequest)
    summary = handler.check(request)
    return summary.to_message() if summary else None


def _read(message: Message) -> Body:
    try:
        return REQUESTS[message.kind](**message.body)
    except (KeyError, ValueError):
        raise RequestRejectedError(
            "unreadable", "The coordinator sent a message that this site cannot read."
        ) from None


def _log(path: Path, request: Message, response: Message) -> None:
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "asked": request.kind,
        "sent": response.body,
        "tensors": {name: list(tensor.shape) for name, tensor in response.payload.tensors.items()},
        "sha256": hashlib.sha256(response.payload.packed).hexdigest(),
    }
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
