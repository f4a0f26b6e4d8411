"""Sends a run's pretrained backbone to the sites in chunks, from wherever each one stopped."""

from pathlib import Path

import numpy as np
import torch

from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.protocol import (
    Message,
    RunAgreement,
    TensorPayload,
    Transfer,
    Transferred,
    build_requests,
)

CHUNK_BYTES = 8 * 2**20
_TOPIC = "Sending the backbone"


def send_backbone(
    path: Path, agreements: dict[str, RunAgreement], dispatcher: RequestDispatcher, policy: WaitPolicy
) -> None:
    """Send the file `path` to each invited site that does not have all of it."""
    file_size = path.stat().st_size

    def request_byte_counts(sites: list[str], offset: int, payload: TensorPayload) -> dict[str, int]:
        def read(_: str, message: Message) -> int:
            return Transferred(**message.body).byte_count

        requests = build_requests(Transfer, agreements, sites, payload, file_size=file_size, offset=offset)
        return dispatcher.request_all(_TOPIC, requests, read, policy)

    byte_counts = request_byte_counts(dispatcher.select_invited(agreements), 0, TensorPayload())
    while byte_counts := {site: count for site, count in byte_counts.items() if count < file_size}:
        offset = min(byte_counts.values())
        sites = [site for site, count in byte_counts.items() if count == offset]
        chunk = torch.from_numpy(
            np.fromfile(path, np.uint8, min(CHUNK_BYTES, file_size - offset), offset=offset)
        )
        responses = request_byte_counts(sites, offset, TensorPayload({"chunk": chunk}))
        byte_counts = {site: count for site, count in byte_counts.items() if site not in sites} | responses
