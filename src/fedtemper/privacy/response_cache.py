"""A site's cache of its responses. Each is stored before it is sent, and is never rolled back."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedtemper.storage import compute_digest, exists, read_json, write_json
from fedtemper.tensors import Tensors, read_tensors, write_tensors

MAX_SCALE_ATTEMPTS = 3  # one that was foreseen, one that fits, and one to spare
_MAX_REPEATS = 8  # from many sums with fresh factors, the parts could be told apart


class AlreadyAnsweredError(Exception):
    """The site has answered a different request for this round, or a later round."""


@dataclass(frozen=True)
class RequestKey:
    """Identifies an aggregation request. Masks depend on its text, so they cancel only for equal requests."""

    purpose: str
    round: int
    group: list[str]
    weights: str  # their hash
    terms: str  # a hash of the run's agreement and of the round's plan
    exponents: list[int] | None = None
    own_state: int = 0  # the round whose state the site starts from, which may differ between sites

    def __str__(self) -> str:
        return repr(asdict(self) | {"own_state": None})


@dataclass(frozen=True)
class ResponseCache:
    """Stores the last answered round for each purpose. An earlier round is never answered again."""

    directory: Path

    def has_answered(self, purpose: str) -> bool:
        return exists(self.directory / f"{purpose}.json")

    def get_or_create(self, request_key: RequestKey, create_response: Callable[[bool], Tensors]) -> Tensors:
        """Return the cached response to `request_key`, or create it.

        Raise `AlreadyAnsweredError` on a conflict.

        `create_response` receives whether the last answered round had the same weights.
        """
        entry_file = self.directory / f"{request_key.purpose}.json"
        last = read_json(entry_file) if exists(entry_file) else None
        key_fields = asdict(request_key) | {"exponents": None}
        if last is None or request_key.round > last["asked"]["round"]:
            repeats = last["repeats"] + 1 if last and last["asked"]["weights"] == request_key.weights else 0
            if repeats > _MAX_REPEATS or (last and request_key.own_state < last["asked"]["own_state"]):
                raise AlreadyAnsweredError
            entry: dict[str, Any] = {"asked": key_fields, "repeats": repeats, "answers": []}
        elif key_fields == last["asked"]:
            entry = last
        else:
            raise AlreadyAnsweredError

        name = f"{request_key.purpose}-{compute_digest(str(request_key))}.safetensors"
        if name in entry["answers"]:
            return read_tensors(self.directory / name)[0]
        if len(entry["answers"]) == MAX_SCALE_ATTEMPTS:
            raise AlreadyAnsweredError
        response = create_response(entry["repeats"] > 0)
        entry["answers"].append(name)
        self.directory.mkdir(exist_ok=True)
        write_tensors(self.directory / name, response)
        write_json(entry_file, entry)
        for stored in self.directory.glob(f"{request_key.purpose}-*.safetensors"):
            if stored.name not in entry["answers"]:
                stored.unlink()
        return response
