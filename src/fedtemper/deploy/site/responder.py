"""A site's responses with updates and counts, in the forms that its operator allows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedtemper.config.settings import DisclosureSettings
from fedtemper.deploy.protocol import (
    Assess,
    Contribute,
    Describe,
    Evaluated,
    Masked,
    Message,
    Monitor,
    Ready,
    RequestRejectedError,
    TensorPayload,
    Train,
    Trained,
    get_counts_layout,
)
from fedtemper.deploy.site import disclosure
from fedtemper.deploy.site.head_fitting import HeadResponder
from fedtemper.deploy.site.secure import NoSummandError, SecureSite
from fedtemper.deploy.site.session import Session
from fedtemper.deploy.site.terms import AcceptedTerms
from fedtemper.federation.aggregation.fixed_point import FixedPointEncoding, select_update_tensors
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.federation.messages import ClientUpdate
from fedtemper.federation.rounds import MAX_MEAN_LOSS
from fedtemper.metrics.counts import WORST, EvalCounts
from fedtemper.privacy.response_cache import AlreadyAnsweredError, RequestKey
from fedtemper.privacy.summand import Summand
from fedtemper.storage import compute_digest
from fedtemper.tensors import is_finite, read_tensors, write_tensors


class Responder:
    """Builds the responses of a run whose `terms` the site has accepted."""

    def __init__(self, session: Session, terms: AcceptedTerms, settings: DisclosureSettings) -> None:
        self.session, self.secure, self.private, self.settings = (
            session,
            terms.secure,
            terms.private,
            settings,
        )
        self._terms = terms
        self._last_result: tuple[Any, Any] = None, None

    @cached_property
    def head_responder(self) -> HeadResponder:
        return HeadResponder(self.session, self._terms, self.settings)

    def respond(self, request: Train | Monitor | Assess | Describe, weights: TensorPayload) -> Message:
        if isinstance(request, Describe):
            return self._respond_with_statistics(request)
        weights_file = self.session.state / "weights.safetensors"
        if request.form == "ready":
            write_tensors(weights_file, weights.tensors)
        elif not weights.tensors:
            weights = TensorPayload(read_tensors(weights_file)[0])
        if isinstance(request, Train):
            return self._respond_with_update(request, weights)
        return self._respond_with_counts(request, weights)

    def _respond_with_update(self, request: Train, weights: TensorPayload) -> Message:
        """Train from `weights`, and return the update unmasked, masked, or only whether it is ready."""
        session = self.session

        request_key = replace(
            self._build_request_key(
                "update" if request.round else "trunk", request, weights, request.attack_steps
            ),
            exponents=request.exponents,
            own_state=request.accepted,
        )

        def compute_update() -> ClientUpdate:
            return self._compute_once(request, weights, lambda: session.update(request, weights.tensors))

        def release_update() -> ClientUpdate:
            return (
                self.private.release(request_key, request, compute_update)
                if self.private
                else compute_update()
            )

        if request.form == "plain":
            disclosure.require_plain(self.settings)
            if self.secure:  # its robust-aggregation sample is too small to disclose
                raise RequestRejectedError(
                    "unreadable", "The coordinator asks for a plain update in a secure run."
                )
            try:
                update = release_update()
            except AlreadyAnsweredError:
                raise RequestRejectedError(
                    "budget", "The coordinator asks for a second private update in one round."
                ) from None
            # Unchecked, since a loss that is not finite is the coordinator's to reject.
            return Trained.model_construct(metrics=update.metrics).to_message(TensorPayload(update.update))
        secure = self._get_secure_site()
        if request.form == "ready":
            return Ready(
                has_summand=_is_plausible(compute_update()), least_sites=secure.least_sites
            ).to_message()

        def create_summand(factor: float) -> Summand:
            factor = 1 if self.private else factor  # the noise hides more, and must keep its size
            if not _is_plausible(update := release_update()):
                raise NoSummandError
            encoding = FixedPointEncoding(
                select_update_tensors(weights.tensors, request.round), session.trainer.flat.sizes
            )
            scaled = replace(update, metrics=replace(update.metrics, loss=update.metrics.loss * factor))
            if factor != 1 and request.round:
                session.save_scaled_state(request, update, factor)
            weight = session.plan_round(request).population_weight
            return encoding.encode(scaled, weight * factor, request.exponents)

        return secure.respond(request_key, create_summand)

    def _respond_with_counts(self, request: Monitor | Assess, weights: TensorPayload) -> Message:
        """Evaluate `weights`, and return the counts unmasked, masked, or only whether they are ready."""
        session, images = self.session, self.session.get_held_out_images(request)
        layout = get_counts_layout(type(request), session.agreement)
        shares_metrics = self.settings.share_figures and isinstance(request, Assess)

        def compute_counts() -> EvalCounts:
            return self._compute_once(
                request, weights, lambda: session.compute_counts(request, weights.tensors)
            )

        def has_summand() -> bool:
            return len(images) > 0 and abs(compute_counts().loss) < MAX_MEAN_LOSS * len(images)

        def may_share() -> bool:
            return (
                len(images) >= MIN_IMAGE_COUNT and compute_counts().attacked[WORST].images >= MIN_IMAGE_COUNT
            )

        if request.form == "plain":
            if not shares_metrics:
                disclosure.require_plain(self.settings)
            with_tables = isinstance(request, Monitor) and bool(layout.tables)
            sent = (
                disclosure.to_sent_counts(compute_counts(), len(images), with_tables=with_tables)
                if may_share()
                else None
            )
            return Evaluated(counts=sent).to_message()
        secure = self._get_secure_site()
        if request.form == "ready":
            hashes = session.dataset.identities.hashes[images.rows.numpy()]
            subgroups = [
                values[images.rows.numpy()].tolist() for values in session.dataset.subgroups.values()
            ]
            samples = sorted(zip(hashes.tolist(), images.labels.tolist(), *subgroups, strict=True))
            return Ready(
                has_summand=has_summand(),
                least_sites=secure.least_sites,
                shares_metrics=shares_metrics and may_share(),
                images=secure.derive_token(compute_digest(samples)),
            ).to_message()

        def create_summand(factor: float) -> Summand:
            if (
                factor != 1 or not has_summand()
            ):  # these weights have been counted, and counts cannot be blurred
                raise NoSummandError
            return Summand.from_numbers(layout.to_numbers(compute_counts()))

        return secure.respond(
            self._build_request_key(request.kind, request, weights, getattr(request, "decision", None)),
            create_summand,
        )

    def _respond_with_statistics(self, request: Describe) -> Message:
        """Return the feature statistics for out-of-distribution detection.

        A private run rejects the request.
        """
        if self.private:
            raise RequestRejectedError(
                "budget", "The coordinator asks about the training images without noise."
            )

        def create_summand(_factor: float = 1) -> Summand:
            return Summand.from_numbers(self.session.compute_statistics(request.fitted).tolist())

        if request.form == "plain":
            disclosure.require_plain(self.settings)
            return Masked().to_message(TensorPayload(create_summand().to_tensors()))
        if request.form == "ready":
            return Ready(has_summand=True, least_sites=self._get_secure_site().least_sites).to_message()
        purpose = "distances" if request.fitted else "moments"
        request_key = self._build_request_key(purpose, request, TensorPayload(), request.fitted)
        return self._get_secure_site().respond(replace(request_key, round=0), create_summand)

    def _get_secure_site(self) -> SecureSite:
        if self.secure is None:
            raise RequestRejectedError(
                "unreadable", "The coordinator asks for a secure sum in a run without keys."
            )
        return self.secure

    def _build_request_key(
        self, purpose: str, request: Contribute, weights: TensorPayload, *terms: object
    ) -> RequestKey:
        common = compute_digest(request.agreement.serialize_common_fields(), *terms)
        return RequestKey(purpose, request.round, sorted(request.group), weights.sha256, common)

    def _compute_once[Part](
        self, request: Contribute, weights: TensorPayload, compute: Callable[[], Part]
    ) -> Part:
        """Return `compute()`, cached for the last request, which may be repeated in another form or scale."""
        key = (
            request.kind,
            request.model_dump(include={"round", "attack_steps", "accepted", "decision"}),
            weights.sha256,
        )
        if key != self._last_result[0]:
            self._last_result = key, compute()
        return self._last_result[1]


def _is_plausible(reply: ClientUpdate) -> bool:
    """Return whether `reply` is finite with a plausible loss. The coordinator cannot check a masked one."""
    has_finite_update = all(map(is_finite, reply.update.values()))
    return has_finite_update and abs(reply.metrics.loss) <= MAX_MEAN_LOSS * reply.metrics.images
