"""A site's record of a run's terms, which the coordinator cannot change afterwards."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedtemper.data.dataset import Dataset
from fedtemper.deploy.protocol import RequestRejectedError, RunAgreement
from fedtemper.deploy.site.private import PrivateSite
from fedtemper.deploy.site.secure import SecureSite
from fedtemper.privacy.response_cache import ResponseCache
from fedtemper.storage import create_corruption_error, exists, write_text


@dataclass(frozen=True)
class AcceptedTerms:
    """A run that a site has agreed to take part in."""

    agreement: RunAgreement
    state_directory: Path
    dataset: Dataset  # with the split that the site made by itself
    secure: SecureSite | None  # None without secure aggregation
    private: PrivateSite | None  # None without differential privacy


def pin_agreement(agreement: RunAgreement, state_directory: Path) -> None:
    """Store the run's first `agreement`, and raise `RequestRejectedError` for any later one that differs from
    it.
    """
    path = state_directory / "agreement.json"
    if not exists(path):
        # A state of format 3 has no such file, but its ledger shows whether updates had noise.
        response_cache = ResponseCache(state_directory / "ledger")
        if (
            agreement.spec.privacy
            and response_cache.has_answered("update")
            and not response_cache.has_answered("noised")
        ):
            raise RequestRejectedError(
                "terms", "The coordinator calls this run private, but its updates had no noise."
            )
        write_text(path, agreement.model_dump_json(indent=1) + "\n")
    try:
        pinned = RunAgreement.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise create_corruption_error(path, error.errors()[0]["msg"]) from None
    # The runtime describes the coordinator's own machine, which may change.
    variable_fields: dict[str, Any] = {"spec": {"runtime": True}}
    if pinned.spec.backbone and pinned.spec.backbone.has_closed_form_head:  # which chooses the depth
        variable_fields = {"spec": {"runtime": True, "backbone": {"depth"}}, "model_digest": True}
    terms = [item.model_dump(exclude=variable_fields) for item in (pinned, agreement)]
    if terms[0] != terms[1]:
        raise RequestRejectedError(
            "terms",
            "The coordinator has changed this run's settings or sites, so nothing is sent. It began with "
            f"those in {path}.",
        )
