"""Messages as the content of Flower messages."""

import json
from typing import Any

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.inflatable.inflatable_object import UnexpectedObjectContentError, iterate_object_tree

from fedtemper.deploy.protocol import Message, TensorPayload


def encode(message: Message) -> RecordDict:
    packed = message.payload.packed
    head = ConfigRecord({"kind": message.kind, "version": message.version, "body": json.dumps(message.body)})
    payload = Array(dtype="uint8", shape=(len(packed),), stype="safetensors", data=packed)
    return RecordDict({"head": head, "payload": ArrayRecord({"tensors": payload})})


def decode(content: RecordDict) -> Message:
    try:
        head = content.config_records["head"]
        tensors = safetensors.torch.load(content.array_records["payload"]["tensors"].data)
        body = dict(json.loads(str(head["body"])))
        return Message(str(head["kind"]), body, TensorPayload(tensors), str(head["version"]))
    except (KeyError, ValueError, TypeError, safetensors.SafetensorError):
        return Message("refusal", {"reason": "unreadable"})


class MessageLostError(Exception):
    """The message's parts are gone, or do not fit together."""


class Download:
    """A message that Flower has announced, and whose parts its sender may still be uploading."""

    def __init__(self, client: Any, node: Any, run: int, tree: Any) -> None:
        self._pull = calls.make_pull_object_fn_protobuf(client.PullObject, node, run)
        self._confirm = calls.make_confirm_message_received_fn_protobuf(
            client.ConfirmMessageReceived, node, run
        )
        self._tree = tree
        self._parts: dict[str, bytes] = {}

    def advance(self) -> FlowerMessage | None:
        """Fetch the available parts without blocking.

        Return the message once it is complete, and otherwise None.
        """
        try:
            for part in iterate_object_tree(self._tree):
                if part.object_id not in self._parts:
                    self._parts[part.object_id] = self._pull(part.object_id)
            self._confirm(self._tree.object_id)
            received = transfer.inflate_object_from_contents(self._tree.object_id, self._parts)
        except transfer.ObjectUnavailableError:
            return None
        except (transfer.ObjectPullError, UnexpectedObjectContentError, ValueError, KeyError) as error:
            raise MessageLostError from error
        if not isinstance(received, FlowerMessage):
            raise MessageLostError
        received.metadata.__dict__["_message_id"] = self._tree.object_id
        return received
