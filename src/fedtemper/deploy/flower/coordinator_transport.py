"""The coordinator's end: a SuperLink on loopback, whose one run this process drives itself."""

import hashlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpx
from flwr.app import Message as FlowerMessage
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import run_from_proto
from flwr.proto import control_pb2 as control
from flwr.proto import runtime_pb2 as runtime
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid

from fedtemper.deploy.credentials import CoordinatorDirectory, split_address
from fedtemper.deploy.flower import PARENT_HEADER, configure_flower
from fedtemper.deploy.flower.encoding import Download, MessageLostError, decode, encode
from fedtemper.deploy.flower.gateway import run_gateway
from fedtemper.deploy.protocol import Message
from fedtemper.errors import FedtemperError, UsageError
from fedtemper.host import set_environment

# Flower starts a run only from a bundle. This one holds no code, and nobody unpacks it.
_BUNDLE = b"""
[project]
name = "fedtemper"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedtemper"
[tool.flwr.app.components]
serverapp = "unused:app"
clientapp = "unused:app"
"""
_MESSAGE_LIFETIME = 30 * 24 * 3600


class FlowerCoordinatorTransport:
    def __init__(
        self, directory: CoordinatorDirectory, address: str, password: str, process: subprocess.Popen[bytes]
    ) -> None:
        self._directory, self._process = directory, process
        self.nodes: dict[bytes, tuple[str, int]] = {}  # by public key: the site's name and node id
        self._arriving: dict[str, Download] = {}
        authority = directory.authority_file.read_bytes()
        self._control = ControlHttpClient.from_server_address(address, False, authority, [])
        self._control._client.headers[PARENT_HEADER] = password
        self._wait_for_start()
        bundle = build_fab_from_files({"pyproject.toml": _BUNDLE})[0]
        self._control.StartRun(
            control.StartRunRequest(fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle))
        )
        with RuntimeHttpClient.from_server_address(address, False, authority, []) as executor:
            executor._client.headers[PARENT_HEADER] = password
            task = executor.AcquireTask(
                runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            )
        self._grid = HttpGrid(address, False, authority, token=task.token)
        self._grid._retry_invoker.max_tries = 3  # on loopback, a SuperLink that is silent is dead
        self._grid._runtime_client._client.headers[PARENT_HEADER] = password
        self._control._retry_invoker = self._grid._retry_invoker  # a call may time out across a suspension
        task_input = self._grid._runtime_client.PullTaskInput(runtime.PullTaskInputRequest())
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = (
            task_input.task_id,
            task_input.run.run_id,
            SUPERLINK_NODE_ID,
        )
        self._grid.set_run(run_from_proto(task_input.run))
        self._grid._runtime_client.SendTaskHeartbeat(runtime.SendTaskHeartbeatRequest())  # it lasts a year
        self._sync_invitations()

    def _wait_for_start(self) -> None:
        while self._process.poll() is None:
            with suppress(httpx.TransportError):
                self._control.ListNodes(control.ListNodesRequest())
                return
            time.sleep(0.1)
        raise FedtemperError(
            f"Flower's SuperLink did not start. See {self._directory.path / 'superlink.log'}"
        )

    def _sync_invitations(self) -> None:
        invited, nodes = (
            {key: name for name, key in self._directory.load_site_keys().items()},
            dict(self.nodes),
        )
        for key in nodes.keys() - invited.keys():
            self._control.UnregisterNode(control.UnregisterNodeRequest(node_id=nodes.pop(key)[1]))
        for key in invited.keys() - nodes.keys():
            nodes[key] = (
                invited[key],
                self._control.RegisterNode(control.RegisterNodeRequest(public_key=key)).node_id,
            )
        self.nodes = nodes  # replaced whole, since other threads read it

    def watch_invitations(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            with suppress(httpx.HTTPError, FileNotFoundError):
                self._sync_invitations()

    def list_invited_sites(self) -> list[str]:
        return list(self._directory.load_site_keys())

    def get_connections(self) -> dict[str, Any]:
        """Return, for each online site, a value that changes whenever it reconnects."""
        names = {node: name for name, node in self.nodes.values()}
        listed = self._control.ListNodes(control.ListNodesRequest()).nodes_info
        online = (info for info in listed if info.status == "online" and info.node_id in names)
        return {names[info.node_id]: (info.node_id, info.last_activated_at) for info in online}

    def send(self, messages: dict[str, Message], connections: dict[str, Any]) -> dict[str, str]:
        """Send `messages`, and return the site of each by its message ID."""
        outgoing = [
            FlowerMessage(encode(message), connections[site][0], "train", ttl=_MESSAGE_LIFETIME)
            for site, message in messages.items()
        ]
        return dict(zip(self._grid.push_messages(outgoing), messages, strict=True))

    def collect(self, ids: list[str]) -> dict[str, Message | None]:
        """Return the complete replies by the ID of their request, with None for a lost message.

        Flower's own call waits for a reply that is half uploaded, so one stalled site would stall all.
        """
        client = self._grid._runtime_client
        if unannounced := [request_id for request_id in ids if request_id not in self._arriving]:
            announced = client.PullMessages(runtime.PullAppMessagesRequest(message_ids=unannounced))
            for reply, tree in zip(announced.messages_list, announced.message_object_trees, strict=True):
                self._arriving[reply.metadata.reply_to_message_id] = Download(
                    client, self._grid.node, self._grid.run.run_id, tree
                )
        replies: dict[str, Message | None] = {}
        for request_id, download in list(self._arriving.items()):
            try:
                if (received := download.advance()) is None:
                    continue
                replies[request_id] = None if received.has_error() else decode(received.content)
            except MessageLostError:
                replies[request_id] = None
            del self._arriving[request_id]
        return replies


@contextmanager
def open_transport(
    directory: CoordinatorDirectory, listen: str | None
) -> Iterator[FlowerCoordinatorTransport]:
    """Start a SuperLink and the public gateway, and yield the transport that uses them."""
    with configure_flower(), ExitStack() as stack:
        listener = stack.enter_context(_listen(directory, listen))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        password = secrets.token_hex(32)
        process = stack.enter_context(_run_superlink(directory, port, password))
        try:
            # Flower's clients read the proxy variables when they are created, and these reach only loopback.
            with set_environment(no_proxy="*"):
                transport = FlowerCoordinatorTransport(directory, f"127.0.0.1:{port}", password, process)
            stop = threading.Event()
            threading.Thread(target=transport.watch_invitations, args=(stop,), daemon=True).start()
            stack.callback(stop.set)
            stack.enter_context(
                run_gateway(directory, listener, f"127.0.0.1:{port}", password, lambda: transport.nodes)
            )
            yield transport
        except httpx.HTTPError as error:
            raise FedtemperError(f"Flower's SuperLink failed ({error}). Serve again to resume.") from None


def _listen(directory: CoordinatorDirectory, listen: str | None) -> socket.socket:
    host, port = split_address(listen or directory.address)
    if not listen and host not in ("localhost", "127.0.0.1", "::1"):
        host = "::" if ":" in host else "0.0.0.0"  # the public name may belong to a router
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Free it, or give --listen."
        ) from None


@contextmanager
def _run_superlink(
    directory: CoordinatorDirectory, port: int, password: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a SuperLink subprocess whose state is only in memory, so that no update is written to disk."""
    command: list[Any] = [sys.executable, "-m", "fedtemper.deploy.flower.superlink_process"]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--isolation",
        "process",
        "--enable-supernode-auth",
    ]
    command += ["--ssl-ca-certfile", directory.authority_file, "--ssl-certfile", directory.certificate_file]
    command += ["--ssl-keyfile", directory.key_file, "--disable-runtime-dependency-installation"]
    with (
        tempfile.TemporaryDirectory(dir=directory.path, prefix=".flower-") as home,
        (directory.path / "superlink.log").open("w") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=os.environ | {"FLWR_HOME": home, "FLWR_LOG_LEVEL": "ERROR"},
            start_new_session=True,  # so that Ctrl-C reaches only the coordinator
        ) as process,
    ):
        assert process.stdin
        process.stdin.write(f"{password}\n".encode())  # other users can read arguments
        process.stdin.flush()
        yield process  # leaving closes its stdin, and waits
