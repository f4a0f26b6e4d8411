"""The common classes, image format and monitored split, from the sites' summaries."""

from collections.abc import Iterable

from natsort import natsorted

from fedtemper.config.image_format import ImageFormat, Window
from fedtemper.data.intensity import merge_scales
from fedtemper.deploy.coordinator.class_name_validation import validate_class_names
from fedtemper.deploy.protocol import DataSummary
from fedtemper.errors import UsageError, format_list
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.federation.planning import get_min_group_size


def merge_classes(summaries: dict[str, DataSummary], are_distinct: bool = False) -> tuple[str, ...]:
    """Return the union of the sites' classes. Unless `are_distinct`, reject two spellings of one name."""
    if not are_distinct:
        validate_class_names({site: summary.classes for site, summary in summaries.items()})
    names = {name for summary in summaries.values() for name in summary.classes}
    if len(names) < 2:
        raise UsageError(
            f"All sites hold only the class {format_list(list(names))}; a classifier needs two or more."
        )
    declared = (o.classes for o in summaries.values() if o.is_order_declared and set(o.classes) == names)
    return tuple(next(declared, natsorted(names)))


def merge_formats(summaries: dict[str, DataSummary], window: Window | None = None) -> ImageFormat:
    """Return the largest site's size, color if any site has it, and a common intensity scale or `window`."""
    largest = max(summaries.values(), key=lambda summary: summary.train_images).format
    channels = {summary.format.channels for summary in summaries.values()}
    if len(channels) > 1 and channels != {1, 3}:
        raise UsageError(
            f"The sites' images have {format_list(sorted(channels))} channels, which cannot be mixed."
        )
    formats = {site: summary.format for site, summary in summaries.items()}
    high_bit_depth = {
        site: (local.window, local.scale) for site, local in formats.items() if local.window and local.scale
    }
    window, scale = merge_scales(high_bit_depth, window) if high_bit_depth else (window, None)
    return largest.model_copy(update={"channels": max(channels), "window": window, "scale": scale})


def choose_monitored_split(summaries: dict[str, DataSummary], secure_sum: bool) -> tuple[str, int]:
    """Return the split to monitor, and the largest size of that split at any site."""

    def can_report(sizes: list[int]) -> bool:
        if not secure_sum:
            return max(sizes) >= MIN_IMAGE_COUNT
        holders = [summary for summary, size in zip(summaries.values(), sizes, strict=True) if size]
        return bool(holders) and len(holders) >= get_required_group_size(holders, len(summaries))

    tested = [summary.test_images for summary in summaries.values()]
    if not can_report(tested):
        cause = (
            "Fewer sites hold out test images than their --least-sites"
            if secure_sum
            else f"No site holds out {MIN_IMAGE_COUNT} test images, the fewest that it may report on"
        )
        raise UsageError(f"{cause}. Join with a larger --test-fraction.")
    validated = [summary.validation_images for summary in summaries.values()]
    return ("validation", max(validated)) if can_report(validated) else ("test", max(tested))


def get_required_group_size(summaries: Iterable[DataSummary], members: int) -> int:
    """Return the smallest group that all `summaries` accept, in a federation of `members` sites."""
    return max(summary.least_sites or get_min_group_size(members) for summary in summaries)


def merge_subgroups(summaries: dict[str, DataSummary]) -> tuple[tuple[str, str], ...]:
    """Return the (column, value) pairs of the columns that every site provides."""
    offers = [summary.subgroups for summary in summaries.values()]
    columns = [column for column in offers[0] if all(column in offer for offer in offers)]
    return tuple(
        (column, value)
        for column in columns
        for value in sorted({v for offer in offers for v in offer[column]})
    )
