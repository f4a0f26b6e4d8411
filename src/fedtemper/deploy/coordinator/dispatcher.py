"""Sends a request to every site and collects the responses, despite restarts,
disconnections and slow sites.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from fedtemper.deploy.protocol import VERSION, Message, Notice
from fedtemper.deploy.transport import CoordinatorTransport
from fedtemper.errors import format_list
from fedtemper.progress import Progress

_STATUS_INTERVAL_SECONDS = 15
REJECTION_REASONS = {
    "model": "its model or method is not this run's (see --model and --method of `site join`)",
    "data": "its data is not what it was when the run began",
    "earlier": "it needs its directory of the run that this one starts from (--init of `site join`)",
    "folder": "its --out holds another run's model",
    "plain": "it sends nothing without secure aggregation, unless it joins with --allow-plain",
    "weight": "it would dominate the sum (lower --synthetic-share)",
    "another run": "it was taking part in another run, and its operator must join anew",
    "terms": "the run's settings or sites are not those that it began with",
    "budget": "the run is not private, or would exceed its --max-dp-epsilon",
    "group": "the sum has fewer sites than its --least-sites",
    "roster": "it does not trust the roster of keys (see --roster of `site join`)",
    "roster shown": "its operator is comparing the roster's fingerprint",
    "memory": "it ran out of memory",
    "disk": "it cannot read or write its disk",
    "unreadable": "its message cannot be read",
    "error": "it failed; the cause is in its own log",
}


@dataclass(frozen=True)
class WaitPolicy:
    """How long to wait for sites. Without a `timeout`, every site is awaited."""

    quorum: int = 1
    timeout: float | None = None


@dataclass(frozen=True)
class FollowUp:
    """Returned instead of a response: the site gets `message`, and the request again when it reconnects."""

    message: Message


class RequestDispatcher:
    """Dispatches requests.

    `observe` is called repeatedly with the topic, the awaited sites and the connected sites.
    """

    def __init__(
        self,
        transport: CoordinatorTransport,
        progress: Progress,
        observe: Callable[[str, list[str], list[str]], None] = lambda *_: None,
    ) -> None:
        self.transport, self.progress, self.observe = transport, progress, observe
        self.members: Collection[str] | None = None  # once a run has begun
        self._present: set[str] = set()
        self._rejected_sites: dict[str, Any] = {}
        # Each message's site and connection. Late replies are collected too, which frees their memory.
        self._unanswered: dict[str, tuple[str, Any]] = {}

    def select_invited(self, sites: Collection[str]) -> list[str]:
        """Return those of `sites` whose invitations are not revoked, in their order."""
        invited = self.transport.list_invited_sites()
        return [site for site in sites if site in invited]

    def request_all[Answer](
        self,
        topic: str,
        messages: dict[str, Message],
        read: Callable[[str, Message], Answer | FollowUp],
        policy: WaitPolicy,
        are_enough: Callable[[dict[str, Answer]], bool] = lambda _: True,
    ) -> dict[str, Answer]:
        """Send `messages`, and return the responses that `read` accepts without a ValueError, in the same
        order.

        After the timeout it continues with a quorum, if those responses also `are_enough`.
        """
        waiting = dict(messages)
        responses: dict[str, Answer] = {}
        sent_on: dict[str, Any] = {}  # the connection on which each site was last sent its message
        requested: set[str] = set()
        started = time.monotonic()
        next_status_time, pause = started + _STATUS_INTERVAL_SECONDS, 0.03
        while waiting:
            connections = self._refresh_connections(waiting)
            self.observe(topic, list(waiting), list(connections))
            # A site that is still busy with an earlier message gets no new one, or it could never catch up.
            free = connections.keys() - {s for s, on in self._unanswered.values() if connections.get(s) == on}
            if due := {
                s: message for s, message in waiting.items() if s in free and connections[s] != sent_on.get(s)
            }:
                requested |= self._send(due, connections)
                sent_on |= {site: connections[site] for site in due}
            time.sleep(pause := min(0.25, 1.5 * pause))
            for message_id, reply in self.transport.collect(list(self._unanswered)).items():
                site, connection = self._unanswered.pop(message_id)
                if message_id not in requested or site not in waiting:
                    continue
                if reply is None:
                    sent_on.pop(site, None)
                elif not self._is_rejection(site, reply):
                    response = self._read(topic, site, reply, read)
                    if isinstance(response, FollowUp):
                        self._send({site: response.message}, {site: connection})
                        continue
                    del waiting[site]
                    responses |= response
            now = time.monotonic()
            is_late = policy.timeout and now - started > policy.timeout
            if (
                waiting
                and is_late
                and len(responses) >= self.compute_quorum(policy, list(messages))
                and are_enough(responses)
            ):
                self.progress.print_note(f"{topic}: going on without {format_list(list(waiting))}.")
                break
            if waiting and now > next_status_time:
                names = [site if site in connections else f"{site} (not connected)" for site in waiting]
                self.progress.print_note(f"{topic}: waiting for {format_list(names)}.")
                next_status_time = now + max(_STATUS_INTERVAL_SECONDS, (now - started) / 2)
        return {site: responses[site] for site in messages if site in responses}

    def notify_all(self, notice: Notice, seconds: float) -> None:
        """Send `notice` to the connected sites, and wait up to `seconds` for their responses."""
        connected = [site for site in self.transport.get_connections() if site not in self._rejected_sites]
        self.request_all(
            "Stopping", dict.fromkeys(connected, notice.to_message()), lambda *_: None, WaitPolicy(0, seconds)
        )

    def _send(self, messages: dict[str, Message], connections: dict[str, Any]) -> set[str]:
        sent = self.transport.send(messages, connections)
        self._unanswered |= {message_id: (site, connections[site]) for message_id, site in sent.items()}
        return set(sent)

    def _read[Answer](
        self, topic: str, site: str, reply: Message, read: Callable[[str, Message], Answer | FollowUp]
    ) -> dict[str, Answer] | FollowUp:
        try:
            response = read(site, reply)
        except ValueError as error:
            self.progress.print_note(f"{topic}: rejected the answer of {site}: {str(error).splitlines()[0]}.")
            return {}
        return response if isinstance(response, FollowUp) else {site: response}

    def compute_quorum(self, policy: WaitPolicy, requested: list[str]) -> int:
        """Return how many usable responses are required from the sites `requested`, in proportion to their
        number.
        """
        invited = [
            site
            for site in self.transport.list_invited_sites()
            if self.members is None or site in self.members
        ]
        remaining = len(set(requested) & set(invited))
        in_proportion = policy.quorum * len(requested) // max(len(requested), len(invited), 1)
        return policy.quorum and max(1, min(remaining, in_proportion))

    def _refresh_connections(self, waiting: dict[str, Message]) -> dict[str, Any]:
        """Return the members' connections.

        Report changes, reject late sites, and drop revoked ones from `waiting`.
        """
        connections, invited = self.transport.get_connections(), self.transport.list_invited_sites()
        if self.members is not None:
            for site in connections.keys() - self.members:
                if self._rejected_sites.get(site) != connections[site]:
                    self._send({site: Notice(reason="late").to_message()}, connections)
                    self._rejected_sites[site] = connections[site]
                    self.progress.print_note(
                        f"{site} was invited after this run began, and can join the next."
                    )
            connections = {site: value for site, value in connections.items() if site in self.members}
            invited = [site for site in invited if site in self.members]
        for site in sorted(self._present ^ connections.keys()):
            change = "has joined" if site in connections else "has left" if site in invited else "is revoked"
            self.progress.print_note(f"{site} {change} ({len(connections)} of {len(invited)} present).")
        self._present = set(connections)
        for site in waiting.keys() - invited:
            del waiting[site]
        return connections

    def _is_rejection(self, site: str, message: Message) -> bool:
        if message.version != VERSION:
            reason = f"it runs fedtemper {message.version[:20]!r}, and this is {VERSION!r}"
        elif message.kind != "answer":
            reason = REJECTION_REASONS.get(str(message.body.get("reason")), REJECTION_REASONS["error"])
        else:
            return False
        self.progress.print_note(f"{site} cannot go on: {reason}. Waiting for it to join again.")
        return True
