"""A site's side of secure aggregation: whom it takes part with, and what it masks for them."""

from collections.abc import Callable
from pathlib import Path

from fedtemper.config.settings import DisclosureSettings
from fedtemper.deploy.protocol import Masked, Message, RequestRejectedError, RunAgreement, TensorPayload
from fedtemper.errors import format_list
from fedtemper.federation.planning import get_min_group_size
from fedtemper.privacy.group_cipher import GroupCipher
from fedtemper.privacy.masks import Masker, derive_key
from fedtemper.privacy.response_cache import AlreadyAnsweredError, RequestKey, ResponseCache
from fedtemper.privacy.roster import RunKeys, compute_fingerprint
from fedtemper.privacy.summand import Summand
from fedtemper.progress import Progress
from fedtemper.storage import exists, write_text
from fedtemper.tensors import Tensors

_NOT_PINNED = (
    "That is not the one in --roster, so nothing is sent. If the sites have changed, compare the new one "
    "with them, and pin that."
)


class NoSummandError(Exception):
    """The site has no usable summand."""


class SecureSite:
    """Masks a site's summands. The constructor verifies the roster.

    Args:
        keys: The site's own.
        agreement: With the roster.
        settings: The operator's rules.
        state: The site's directory for this run.
        progress: Hears the roster's fingerprint.
    """

    def __init__(
        self,
        keys: RunKeys,
        agreement: RunAgreement,
        settings: DisclosureSettings,
        state: Path,
        progress: Progress,
    ) -> None:
        self.keys, self.roster, self.response_cache = keys, agreement.roster, ResponseCache(state / "ledger")
        self.least_sites = settings.least_sites or get_min_group_size(len(agreement.members))
        try:
            self.masker = Masker(keys.name, keys.derive_shared_secrets(self.roster))
        except ValueError as error:
            raise RequestRejectedError(
                "roster", f"The coordinator's roster cannot be trusted: {error}."
            ) from None
        seen, pinned_file = compute_fingerprint(self.roster), state / "roster"
        description = f"Roster {seen}: {format_list(list(self.roster), max_count=100)}."
        if settings.roster == "show":
            raise RequestRejectedError(
                "roster shown",
                f"{description} Nothing about the images has been summed. If every site sees the same, "
                f"join again with --roster {seen}",
            )
        if settings.roster and settings.roster != seen.replace("-", ""):
            raise RequestRejectedError("roster", f"{description} {_NOT_PINNED}")
        if exists(pinned_file) and pinned_file.read_text() != seen:
            raise RequestRejectedError(
                "roster", f"{description} This run began with another, so nothing is sent."
            )
        write_text(pinned_file, seen)
        progress.print_note(description)

    def validate_group(self, group: list[str]) -> None:
        """Raise `RequestRejectedError` unless `group` lists this site and other sites of the roster, each
        once.
        """
        if not (
            self.keys.name in group and set(group) <= self.roster.keys() and len(set(group)) == len(group)
        ):
            raise RequestRejectedError(
                "unreadable", "The coordinator has named a group that does not fit the roster."
            )

    def respond(self, request_key: RequestKey, create_summand: Callable[[float], Summand]) -> Message:
        """Return the masked response.

        `create_summand(factor)` returns the summand with its update and loss scaled.
        """
        self.validate_group(request_key.group)
        if len(request_key.group) < self.least_sites:
            if request_key.purpose == "update":
                raise self._create_group_error(len(request_key.group))
            return Masked(declined="too few sites").to_message()

        def create_response(is_repeat: bool) -> Tensors:
            summand = create_summand(self._derive_scale_factor(request_key) if is_repeat else 1)
            return self.masker.mask(summand, request_key.group, str(request_key)).to_tensors()

        try:
            return Masked().to_message(
                TensorPayload(self.response_cache.get_or_create(request_key, create_response))
            )
        except AlreadyAnsweredError:
            return Masked(declined="already answered").to_message()
        except NoSummandError:
            return Masked(declined="no part").to_message()

    def create_cipher(self, request_key: RequestKey) -> GroupCipher:
        """Return the cipher that hides the sum for `request_key` from the coordinator."""
        return GroupCipher(
            self.masker, self.keys.exchange.private_bytes_raw(), request_key.group, str(request_key)
        )

    def derive_token(self, content: str) -> str:
        """Return a keyed hash of `content` that is stable across runs and reveals nothing else."""
        return derive_key(self.keys.identity.private_bytes_raw(), f"token {content}".encode()).hex()[:32]

    def _derive_scale_factor(self, request_key: RequestKey) -> float:
        """Return a secret factor from 0.5 to 1.5 for a round that repeats the previous weights.

        After a lost round the weights are the same. So might the update be, and then the two rounds' sums
        would differ by exactly the site that was late.
        """
        secret = derive_key(self.keys.exchange.private_bytes_raw(), f"blur {request_key.round}".encode())
        return 0.5 + int.from_bytes(secret[:6]) / 2**48

    def _create_group_error(self, site_count: int) -> RequestRejectedError:
        remedy = f"--least-sites {site_count}" if site_count > 1 else "--allow-plain, in a new run"
        return RequestRejectedError(
            "group",
            f"The coordinator asks for a sum over {site_count} of the sites, and this one joins none of "
            f"under {self.least_sites}. If you accept that, join again with {remedy}.",
        )
