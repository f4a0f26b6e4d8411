"""A site's side of the sums from which a pretrained backbone's head is fitted."""

from functools import cached_property
from typing import Any

from torch import Tensor

from fedtemper.config.settings import DisclosureSettings
from fedtemper.data.dataset import Images
from fedtemper.deploy.protocol import FitHead, Masked, Message, Ready, RequestRejectedError, TensorPayload
from fedtemper.deploy.site import disclosure
from fedtemper.deploy.site.session import Session
from fedtemper.deploy.site.terms import AcceptedTerms
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.federation.head.statistics import HeadQuery, compute_statistic
from fedtemper.privacy.response_cache import RequestKey
from fedtemper.privacy.summand import Summand
from fedtemper.storage import compute_digest
from fedtemper.workflows.head_fitting import HeadStage
from fedtemper.workflows.held_out import with_logit_labels


class HeadResponder:
    """Answers `FitHead`. The constructor rejects a run that has no closed-form head to fit."""

    def __init__(self, session: Session, terms: AcceptedTerms, settings: DisclosureSettings) -> None:
        spec = session.agreement.spec
        is_unaccounted = spec.privacy and not (spec.is_probe and spec.privacy.sampling_rate == 1)
        if session.agreement.is_evaluation or is_unaccounted or not spec.is_head_pending:
            raise RequestRejectedError(
                "unreadable", "The coordinator asks for head statistics in a run without them."
            )
        self._session, self._terms, self._settings = session, terms, settings
        self._stage = HeadStage(session.experiment, session.progress)

    @cached_property
    def _splits(self) -> dict[str, tuple[Images, list[Tensor]]]:
        """The training and validation images, each with their features."""
        dataset, classes = self._session.dataset, self._session.agreement.spec.classes
        splits = {
            name: with_logit_labels(dataset.splits[name], dataset.classes, classes)
            for name in ("train", "validation")
        }
        return {name: (images, self._stage.load_features(images)) for name, images in splits.items()}

    def respond(self, request: FitHead, payload: TensorPayload) -> Message:
        splits, layout, secure = self._splits, self._stage.layout, self._terms.secure
        if request.form == "ready":
            return Ready(has_summand=True, least_sites=secure.least_sites if secure else 1).to_message()
        try:
            query = HeadQuery(request.round, layout.statistics[request.round], payload.tensors)
            layout.validate_query(query)
        except (IndexError, ValueError):
            raise RequestRejectedError(
                "unreadable", "The coordinator's query does not fit this run."
            ) from None
        # The coordinator's runtime may change between a sum and its repetition.
        excluded: dict[str, Any] = {"client": True, "earlier_run": True, "spec": {"runtime"}}
        terms_digest = compute_digest(request.agreement.model_dump_json(exclude=excluded))
        request_key = RequestKey(
            f"head{request.round}", 0, sorted(request.group), payload.sha256, terms_digest
        )

        def compute_values() -> Tensor:
            images, features = splits[query.split]
            values = compute_statistic(layout, query, images, features)
            return values if secure or len(images) >= MIN_IMAGE_COUNT else values.zero_()

        def create_summand(_factor: float = 1) -> Summand:
            private, encoding = self._terms.private, request.agreement.head_encoding
            return encoding.encode(
                private.release_statistic(request_key, request, compute_values)
                if private
                else compute_values()
            )

        if bool(secure) != (request.form == "masked"):
            raise RequestRejectedError(
                "unreadable", f"The coordinator asks for a {request.form} sum against its terms."
            )
        if secure:
            return secure.respond(request_key, create_summand)
        disclosure.require_plain(self._settings)
        return Masked().to_message(TensorPayload(create_summand().to_tensors()))
