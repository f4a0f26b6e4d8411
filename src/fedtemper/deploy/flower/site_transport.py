"""The site's end: a Flower node that only exchanges messages. It never asks for an app bundle."""

import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime

import httpx
from flwr.app import Message as FlowerMessage
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedtemper.deploy.credentials import Invitation, serialize_public_key
from fedtemper.deploy.flower.encoding import Download, MessageLostError, decode, encode
from fedtemper.deploy.flower.gateway import NOT_INVITED
from fedtemper.deploy.protocol import Message
from fedtemper.deploy.proxy import isolate_proxy_variables
from fedtemper.deploy.transport import AlreadyConnectedError, DisconnectedError
from fedtemper.errors import UsageError

_HEARTBEAT_SECONDS = 10  # Flower's shortest; a node counts as gone after twice this
_MAX_POLL_INTERVAL = 0.5
_CHUNK_TIMEOUT_SECONDS = 170  # of 5 MiB, so 0.25 Mbit/s. The SuperLink waits 180 s for the next.


class _UploadTimeoutInterceptor:
    """Extends Flower's 30 s timeout for uploads, which is too short for a slow uplink."""

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        if isinstance(context.message, PushObjectRequest):
            context.request.extensions["timeout"] |= {
                "write": _CHUNK_TIMEOUT_SECONDS,
                "read": _CHUNK_TIMEOUT_SECONDS,
            }
        return call_next(context)


class FlowerSiteTransport:
    def __init__(self, invitation: Invitation) -> None:
        self._invitation, self._key = invitation, invitation.load_private_key()
        signer = NodeAuthHttpInterceptor(self._key, self._key.public_key())
        with isolate_proxy_variables(invitation.address):
            self._client = FleetHttpClient.from_server_address(
                invitation.address,
                False,
                invitation.authority.encode(),
                [signer, _UploadTimeoutInterceptor()],
            )
        self._client._client.follow_redirects = False  # only the coordinator is ever contacted
        self._node: Node | None = None
        self._request: FlowerMessage | None = None

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Connect for the duration of the block. Reconnecting also requests the current message again."""
        self._deactivate_node()
        with self._convert_errors():
            request = fleet.ActivateNodeRequest(
                public_key=serialize_public_key(self._key), heartbeat_interval=_HEARTBEAT_SECONDS
            )
            try:
                self._node = Node(node_id=self._client.ActivateNode(request).node_id)
            except httpx.HTTPStatusError as error:
                if error.response.status_code == httpx.codes.PRECONDITION_FAILED:
                    raise AlreadyConnectedError("this invitation is in use, or was until 20 s ago") from None
                raise
        stop = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=(self._node, stop), daemon=True).start()
        try:
            yield
        finally:
            stop.set()
            self._deactivate_node()

    def _send_heartbeats(self, node: Node, stop: threading.Event) -> None:
        while not stop.wait(_HEARTBEAT_SECONDS / 2):
            with suppress(httpx.HTTPError):
                self._client.SendNodeHeartbeat(
                    SendNodeHeartbeatRequest(node=node, heartbeat_interval=_HEARTBEAT_SECONDS)
                )

    def _deactivate_node(self) -> None:
        if self._node is not None:
            with suppress(httpx.TransportError):  # then it is tried again before connecting
                with suppress(httpx.HTTPStatusError):
                    self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))
                self._node = None

    def close_without_deregistering(self) -> None:
        """Stop without deactivating the node, since Flower would discard its uncollected reply."""
        self._node = None

    def receive(self, seconds: float) -> Message | None:
        assert self._node is not None
        with self._convert_errors():
            pause, deadline = 0.05, time.monotonic() + seconds
            while not (
                pulled := self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
            ).messages_list:
                if time.monotonic() > deadline:
                    return None
                time.sleep(pause := min(_MAX_POLL_INTERVAL, 1.5 * pause))
            tree, run = pulled.message_object_trees[0], pulled.messages_list[0].metadata.run_id
            download = Download(self._client, self._node, run, tree)
            while (received := download.advance()) is None:
                time.sleep(0.05)
        self._request = received
        return decode(received.content)

    def send_response(self, message: Message) -> None:
        assert self._node is not None and self._request is not None
        run = self._request.metadata.run_id
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 0, run, self._node.node_id
        reply = FlowerMessage(encode(message), reply_to=self._request)
        with self._convert_errors(), objects.no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            request = fleet.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
                clientapp_runtime_list=[0],
            )
            pushed = self._client.PushMessages(request)
            push = calls.make_push_object_fn_protobuf(
                self._client.PushObject, self._node, run, pushed.session_id
            )
            transfer.push_objects(
                objects.get_all_nested_objects(reply),
                push,
                object_ids_to_push=set(pushed.objects_to_push),
                max_concurrent_pushes=1,  # two would each get half of a slow uplink
            )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Convert HTTP and TLS errors into `UsageError` or `DisconnectedError`."""
        address = self._invitation.address
        try:
            yield
        except httpx.HTTPStatusError as error:
            status, date = error.response.status_code, error.response.headers.get("date")
            if status == NOT_INVITED:
                raise UsageError(
                    f"{address} does not know this invitation, or has revoked it. Ask for a new one."
                ) from None
            ahead = time.time() - parsedate_to_datetime(date).timestamp() if date else 0
            if status == httpx.codes.UNAUTHORIZED and not -300 < ahead < 5:
                side = "ahead of" if ahead > 0 else "behind"
                raise UsageError(
                    f"This machine's clock is {abs(ahead):.0f} s {side} the coordinator's. Set both right."
                ) from None
            raise DisconnectedError(f"{address} answered {status}") from None
        except (
            httpx.TransportError,
            ssl.SSLError,
            MessageLostError,
            transfer.ObjectPushError,
        ) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UsageError(
                    f"{address} is not the coordinator that made this invitation. "
                    "If a proxy inspects TLS here, have this address exempted."
                ) from None
            raise DisconnectedError(f"cannot reach {address} ({type(error).__name__})") from None
