"""Which clients synthesise, and how many images."""

from statistics import median_high

from fedtemper.config.resolved import SynthesisConfig


def choose_synthetic_counts(sizes: list[int], config: SynthesisConfig) -> list[int]:
    """Return the number of synthetic images for each client, from the real image counts `sizes`."""
    if config.synthesis == "none":
        return [0] * len(sizes)
    typical = median_high(sizes)
    chosen = [config.synthesis_clients == "all" or size < typical / 2 for size in sizes]
    if config.synthetic_share and any(chosen):
        item = max(1, round(config.synthetic_share * sum(sizes) / sum(chosen)))
        return [item * is_chosen for is_chosen in chosen]
    # A client that is not scarce, but was asked to synthesise, still adds half its size.
    return [max(typical - size, size // 2) * is_chosen for size, is_chosen in zip(sizes, chosen, strict=True)]
