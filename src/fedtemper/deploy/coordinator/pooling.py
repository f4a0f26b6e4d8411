"""The coordinator's side of the sum before round one. It adds and returns what only the sites can read."""

from typing import Any

from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.sums import request_sum
from fedtemper.deploy.protocol import Pool, Pooled, RunAgreement, TensorPayload, build_requests
from fedtemper.privacy.group_cipher import count_encrypted_words

_TOPIC = "Looking for duplicates across sites"


def pool_site_data(agreements: dict[str, RunAgreement], dispatcher: RequestDispatcher) -> None:
    """Let the sites pool their class counts and duplicate filters, if the run allows it."""
    common = next(iter(agreements.values()))
    while common.allows_pooling and (group := dispatcher.select_invited(agreements)):
        # A site answers each round for one group only, and a revocation makes a new group.
        fields: dict[str, Any] = {"group": group, "round": len(agreements) - len(group)}
        requests = build_requests(Pool, agreements, group, form="masked", **fields)
        word_count = count_encrypted_words(common.pooled_word_count, len(group))
        if total := request_sum(dispatcher, _TOPIC, requests, (word_count, 0), WaitPolicy()):
            requests = build_requests(Pooled, agreements, group, TensorPayload(total.to_tensors()), **fields)
            dispatcher.request_all(_TOPIC, requests, lambda *_: None, WaitPolicy())
        if total or group == dispatcher.select_invited(agreements):
            return
