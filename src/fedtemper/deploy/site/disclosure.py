"""What a site may send without a mask."""

from dataclasses import replace
from typing import Any

from natsort import natsorted

from fedtemper.config.settings import DataSettings, DisclosureSettings, SiteSettings
from fedtemper.data.dataset import Dataset
from fedtemper.data.public_sizes import estimate_split_sizes
from fedtemper.deploy.protocol import DataSummary, Hello, RequestRejectedError, SentCounts
from fedtemper.evaluation.result import COLLAPSE_FRACTION
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.metrics.counts import ByClass, EvalCounts


def require_plain(settings: DisclosureSettings) -> None:
    if not settings.allow_plain:
        raise RequestRejectedError(
            "plain",
            "The coordinator asks for this site's own updates or metrics, without secure aggregation. It "
            "could then read class shares off them, and rebuild images. If you accept that, join again with "
            "--allow-plain. A lone site must, having nobody to hide among.",
        )


def get_announced_sizes(dataset: Dataset, settings: DataSettings, secure_sum: bool) -> dict[str, int]:
    """Return the split sizes that the site states, which under secure aggregation are estimates."""
    actual = {name: len(images) for name, images in dataset.splits.items()}
    if not secure_sum:
        return actual
    estimated = estimate_split_sizes(dataset, settings)
    estimated["train"] = max(MIN_IMAGE_COUNT, estimated["train"])
    return {name: max(1, estimated[name]) if count else 0 for name, count in actual.items()}


def summarize_data(dataset: Dataset, settings: SiteSettings, hello: Hello) -> DataSummary:
    """Return all that the site states openly about `dataset`."""
    sizes, identities = get_announced_sizes(dataset, settings, hello.secure_sum), dataset.identities
    train_units = None
    if hello.is_private and identities.knows_patients and sizes["train"]:
        unit_count = identities.count_units()
        train_units = max(1, round(unit_count * sizes["train"] / len(dataset.images)))
    return DataSummary(
        train_images=sizes["train"],
        validation_images=sizes["validation"],
        test_images=sizes["test"],
        classes=list(dataset.classes),
        is_order_declared=list(dataset.classes) != natsorted(dataset.classes),
        format=dataset.format,
        subgroups={column: sorted(set(values.tolist())) for column, values in dataset.subgroups.items()},
        privacy_unit=identities.unit if hello.is_private else "image",  # type: ignore[arg-type]
        train_units=train_units,
        shares_patient_ids=settings.share_patient_ids,
        least_sites=settings.least_sites,
    )


def suppress_small_classes(counts: ByClass) -> ByClass:
    """Return `counts` without small classes, and without those that would reveal them through the total."""
    shown, hidden = list(counts), 0
    present = sorted((count.images, label) for label, count in enumerate(counts) if count and count.images)
    for images, label in present:
        if images < MIN_IMAGE_COUNT or 0 < hidden < MIN_IMAGE_COUNT:
            hidden += images
            shown[label] = None
    return shown


def to_sent_counts(counts: EvalCounts, held_out: int, *, with_tables: bool = False) -> SentCounts:
    """Return the shareable part of `counts`, weighted up to the site's `held_out` images."""
    counts = replace(
        counts,
        answers={
            label: n for label, n in counts.answers.items() if n >= COLLAPSE_FRACTION * counts.natural.weight
        },
        natural_by_class=suppress_small_classes(counts.natural_by_class),
        robust_by_class=suppress_small_classes(counts.robust_by_class),
    ).reweight(held_out)
    tables = counts.tables.to_lists() if with_tables else {}
    fields: dict[str, Any] = {name: getattr(counts, name) for name in SentCounts.model_fields}
    fields["tables"] = tables
    return SentCounts(**fields)
