"""The typed and bounded requests and responses between a coordinator and a site."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from typing import Annotated, Any, ClassVar, Literal, Self

import safetensors.torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.resolved import Name, SynthesisConfig
from fedtemper.config.types import Schema, Size, Window
from fedtemper.data.duplicate_filter import FilterLayout
from fedtemper.errors import UsageError
from fedtemper.evaluation.result import list_curve_radii
from fedtemper.evaluation.vector import CountsLayout
from fedtemper.federation.aggregation.fixed_point import COARSEST_EXPONENT, FINEST_EXPONENT
from fedtemper.federation.head.encoding import HeadEncoding
from fedtemper.federation.messages import ClientSize, TrainMetrics
from fedtemper.metrics.calibration_parameters import CalibrationParameters
from fedtemper.metrics.counts import WORST, WeightedAccuracy
from fedtemper.metrics.ood import OodDetector
from fedtemper.metrics.scores import get_table_shapes
from fedtemper.privacy.roster import Roster, SignedKey
from fedtemper.runs.calibration import Calibration
from fedtemper.tensors import Tensors, compute_tensors_digest
from fedtemper.workflows.spec import RunSpec

VERSION = version("fedtemper")
_MAX_CLASSES, _MAX_SITES = 100_000, 10_000

RunKey = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
ImageCount = Annotated[int, Field(ge=0, le=10**9)]
ByClass = Annotated[list[WeightedAccuracy | None], Field(max_length=_MAX_CLASSES)]


class RequestRejectedError(UsageError):
    """A site rejects a request. Only `reason` is sent, and the message stays at the site."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason  # the error code that is sent to the coordinator


@dataclass(frozen=True)
class TensorPayload:
    """Tensors as safetensors bytes, packed once however many sites get them."""

    tensors: Tensors = field(default_factory=dict)

    @cached_property
    def sha256(self) -> str:
        return compute_tensors_digest(self.tensors)

    @cached_property
    def packed(self) -> bytes:
        return safetensors.torch.save(
            {name: t.detach().cpu().contiguous().clone() for name, t in self.tensors.items()}
        )


@dataclass(frozen=True)
class Message:
    """What a transport carries. Nothing in it has been checked."""

    kind: str  # a request's, "answer" or "refusal"
    body: dict[str, Any] = field(default_factory=dict)
    payload: TensorPayload = field(default_factory=TensorPayload)
    version: str = VERSION


class Body(Schema):
    kind: ClassVar[str] = "answer"

    def to_message(self, payload: TensorPayload | None = None) -> Message:
        return Message(self.kind, self.model_dump(mode="json"), payload or TensorPayload())


class Member(Schema):
    """What every site is told of each."""

    name: Name
    train_images: ImageCount
    synthetic_images: ImageCount = 0
    key: SignedKey | None = None  # None in a run without secure aggregation

    @property
    def size(self) -> ClientSize:
        return ClientSize(self.train_images, self.synthetic_images)


class RunAgreement(Schema):
    """What the federation has agreed, as it applies to one site. It comes with every request in a run."""

    run_key: RunKey
    spec: RunSpec
    model_digest: Name
    members: Annotated[tuple[Member, ...], Field(min_length=1, max_length=_MAX_SITES)]
    monitored_split: Literal["validation", "test"] = "test"
    held_out: dict[Literal["validation", "test"], ImageCount] = {}  # noqa: RUF012 (over all sites)
    subgroups: Annotated[tuple[tuple[Name, Name], ...], Field(max_length=1000)] = ()  # columns and values
    is_evaluation: bool = False  # of a finished model, with no training
    filter_image_count: ImageCount = 0  # the capacity of the duplicate filter; 0 in a run that has none
    matches_patients: bool = False  # in that filter, since all sites share their patient IDs
    client: NonNegativeInt
    earlier_run: RunKey | None = None  # the last one that shaped the model and that this site took part in

    @model_validator(mode="after")
    def _validate_members(self) -> Self:
        if not self.client < len({member.name for member in self.members}) == len(self.members):
            raise ValueError("the members do not fit")
        return self

    @property
    def local_member(self) -> Member:
        return self.members[self.client]

    @property
    def roster(self) -> Roster:
        return {member.name: member.key for member in self.members if member.key}

    @property
    def allows_pooling(self) -> bool:
        """Whether the sites pool class counts and duplicate filters: never for a private model."""
        return bool(self.filter_image_count and self.spec.schedule.secure_sum and not self.spec.privacy)

    @property
    def filter_layout(self) -> FilterLayout:
        return FilterLayout(self.filter_image_count, len(self.members))

    @property
    def pooled_word_count(self) -> int:
        return 1 + len(self.spec.classes) + self.filter_layout.word_count

    @property
    def head_encoding(self) -> HeadEncoding:
        image_count = sum(member.train_images for member in self.members) + self.held_out.get("validation", 0)
        return HeadEncoding.from_sizes(image_count, len(self.members), self.spec.privacy)

    def serialize_common_fields(self) -> str:
        """Return the fields that are equal for all sites, as JSON."""
        return self.model_dump_json(exclude={"client", "earlier_run"})


class Hello(Body):
    """Asks for a `DataSummary`."""

    kind = "hello"
    run_key: RunKey
    secure_sum: bool
    calibrate: bool = False
    is_private: bool = False
    is_evaluation: bool = False
    model: Name
    method: Name
    image_size: Size | None = None
    max_side: PositiveInt | None = None
    channels: PositiveInt | None = None
    window: Window | None = None
    synthesis: SynthesisConfig
    deterministic: bool = False
    inherited_format: ImageFormat | None = None  # of the run that this one starts from
    earlier_run: RunKey | None = None


class DataSummary(Body):
    """Under secure aggregation, its counts are estimates that do not depend on labels or pixels."""

    train_images: ImageCount
    validation_images: ImageCount
    test_images: ImageCount
    classes: Annotated[list[Name], Field(max_length=_MAX_CLASSES)]
    is_order_declared: bool
    format: ImageFormat
    subgroups: dict[Name, Annotated[list[Name], Field(max_length=100)]] = {}  # noqa: RUF012 (pydantic copies it)
    key: SignedKey | None = None
    privacy_unit: Literal["patient", "study", "case", "file group", "image"] = "image"  # in a private run
    train_units: PositiveInt | None = None  # if that is not the image
    shares_patient_ids: bool = False
    least_sites: PositiveInt | None = None
    is_trial: bool = False  # from `site join --check`, which then waits for a `Notice` and leaves


class RunRequest(Body):
    agreement: RunAgreement


def build_requests(
    request_type: type[RunRequest],
    agreements: dict[str, RunAgreement],
    sites: Iterable[str],
    payload: TensorPayload | None = None,
    **fields: Any,
) -> dict[str, Message]:
    """Return a request for each of `sites`, with its own agreement and the same `payload` and `fields`."""
    return {site: request_type(agreement=agreements[site], **fields).to_message(payload) for site in sites}


class Prepare(RunRequest):
    """Brings the frozen weights of a model without a backbone file, once, and asks for `Prepared`."""

    kind = "prepare"


class Transfer(RunRequest):
    """Brings the bytes of backbone.safetensors from `offset`, or none, and asks for `Transferred`."""

    kind = "transfer"
    file_size: Annotated[int, Field(gt=0, le=2**35)]
    offset: NonNegativeInt = 0


class Transferred(Body):
    byte_count: NonNegativeInt  # that the site has of the file


class Prepared(Body):
    gan_verdict: Literal["good", "copying", "collapsed", "diverged", "too few images"] | None


class Contribute(RunRequest):
    """Brings the global weights, unless it follows a request for `Ready` that did.

    Attributes:
        form: Asks for the site's part as it is; for `Ready`, once it has its part; or for `Masked`.
        group: The sites whose masks are to cancel.
    """

    round: NonNegativeInt = 0
    form: Literal["plain", "ready", "masked"] = "plain"
    group: Annotated[list[Name], Field(max_length=_MAX_SITES)] = []  # noqa: RUF012 (pydantic copies it)


class Train(Contribute):
    """Asks for an update, and in plain for `Trained`. A site works its plan out from the agreement."""

    kind = "train"
    attack_steps: Annotated[int, Field(ge=0, le=10**4)] = 0
    accepted: NonNegativeInt = 0  # the round of this site's last update that was used
    exponents: list[Annotated[int, Field(ge=FINEST_EXPONENT, le=COARSEST_EXPONENT)]] | None = None


class Trained(Body):
    metrics: TrainMetrics


class Monitor(Contribute):
    """Asks for counts on the monitored split, and in plain for `Evaluated`."""

    kind = "look"


class Assess(Contribute):
    """Asks for counts on the test split, and in plain for `Evaluated`."""

    kind = "assess"
    decision: CalibrationParameters | None = None


class Describe(Contribute):
    """Asks, with no weights, for the moments of the training images or, with `fitted`, their distances."""

    kind = "describe"
    fitted: OodDetector | None = None


class FitHead(Contribute):
    """Brings the `HeadQuery` with the index `round`, and asks for `Masked` with its statistic."""

    kind = "head"


class Pool(Contribute):
    """Asks for `Masked`, with the site's class counts and duplicate filter, encrypted for the other sites."""

    kind = "pool"


class Pooled(Contribute):
    """Brings the sum of the answers to `Pool`, and asks for `Done`."""

    kind = "pooled"


class Ready(Body):
    has_summand: bool  # and not values that are not finite, or no images to count
    least_sites: PositiveInt
    shares_metrics: bool = False
    images: RunKey | None = None  # tells only whether the samples are those of an earlier sum


class Masked(Body):
    """Comes with a masked summand, unless the site declines."""

    declined: Literal["no part", "too few sites", "already answered"] | None = None


class SentCounts(Schema):
    """The part of `EvalCounts` that leaves a site."""

    natural: WeightedAccuracy
    natural_by_class: ByClass
    attacked: Annotated[dict[Name, WeightedAccuracy], Field(max_length=100)]
    robust_by_class: ByClass
    curve: Annotated[list[WeightedAccuracy], Field(max_length=100)]
    loss: Annotated[float, Field(ge=0)]
    patients: ImageCount
    answers: Annotated[dict[NonNegativeInt, float], Field(max_length=1)]
    parts_above_chance: Literal[0, 1]
    signs: Annotated[frozenset[Name], Field(max_length=100)]
    left_out: ImageCount
    tables: dict[Name, list[Annotated[float, Field(ge=0)]]] = {}  # noqa: RUF012 (only to calibrate on)


class Evaluated(Body):
    counts: SentCounts | None = None  # None from a site with too few held-out images


class Finish(RunRequest):
    """Brings the final model, and asks for `Done`."""

    kind = "finish"
    calibration: Calibration | None = None


class Notice(Body):
    """Asks for `Done`. Only the kind of a cause is sent, since its details may name a site's classes."""

    kind = "notice"
    reason: Literal["paused", "evaluated", "diverged", "set-up", "late", "fits", "classes", "intensity"]


class Done(Body):
    pass


REQUESTS: dict[str, type[Body]] = {
    request.kind: request
    for request in (
        Hello,
        Pool,
        Pooled,
        Transfer,
        Prepare,
        FitHead,
        Train,
        Monitor,
        Assess,
        Describe,
        Finish,
        Notice,
    )
}


def get_counts_layout(request_type: type[Monitor | Assess], agreement: RunAgreement) -> CountsLayout:
    spec = agreement.spec
    classes = len(spec.classes)
    if request_type is Monitor:
        calibrates = spec.decision.calibrate and agreement.monitored_split == "validation"
        return CountsLayout(
            classes, (WORST,), 0, get_table_shapes(classes, is_final=False) if calibrates else {}
        )
    tables = get_table_shapes(classes, is_final=True) if spec.schedule.secure_sum else {}
    attacks, radii = (*spec.evaluation.attacks, WORST), len(list_curve_radii(spec.threat))
    return CountsLayout(classes, attacks, radii, tables, agreement.subgroups)
