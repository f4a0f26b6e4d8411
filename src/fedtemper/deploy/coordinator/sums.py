"""The coordinator's side of a secure sum: fix the group, collect its masked parts, and add them."""

from dataclasses import replace

from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.protocol import Masked, Message, Ready
from fedtemper.errors import format_list
from fedtemper.privacy.summand import MaskMismatchError, Summand, add_summands

_DECLINED = {
    "no part": "it has nothing that is fit to be added",
    "too few sites": "the sum has fewer sites than its --least-sites",
    "already answered": "it has answered this for another group or other weights",
}


def poll_readiness(
    dispatcher: RequestDispatcher, topic: str, requests: dict[str, Message], policy: WaitPolicy
) -> dict[str, Ready]:
    """Return the sites' `Ready` responses. The timeout applies only once they form a large enough group."""
    return dispatcher.request_all(
        topic,
        requests,
        lambda _, message: Ready(**message.body),
        policy,
        lambda responses: is_large_enough(select_contributors(responses)),
    )


def select_contributors(responses: dict[str, Ready]) -> dict[str, Ready]:
    return {site: ready for site, ready in responses.items() if ready.has_summand}


def is_large_enough(group: dict[str, Ready]) -> bool:
    return bool(group) and all(len(group) >= ready.least_sites for ready in group.values())


def request_sum(
    dispatcher: RequestDispatcher,
    topic: str,
    requests: dict[str, Message],
    lengths: tuple[int, int],
    policy: WaitPolicy,
) -> Summand | None:
    """Return the sum of the masked responses to `requests`, or None if one is missing or the masks do not
    cancel.

    `lengths` are a summand's words and numbers.
    """

    def read(_: str, message: Message) -> Summand:
        if declined := Masked(**message.body).declined:
            raise ValueError(_DECLINED[declined])
        return Summand.from_tensors(message.payload.tensors, *lengths)

    summands = dispatcher.request_all(topic, requests, read, replace(policy, quorum=0))
    if missing := [site for site in requests if site not in summands]:
        dispatcher.progress.print_note(
            f"{topic} is lost: its sum cannot be read without {format_list(missing)}."
        )
        return None
    total = add_summands(summands.values())
    try:
        total.decode_numbers(len(summands))
    except MaskMismatchError:
        dispatcher.progress.print_note(
            f"{topic} is lost: the masks did not cancel, so some site's part is wrong."
        )
        return None
    return total
