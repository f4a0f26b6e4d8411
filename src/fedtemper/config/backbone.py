"""The description of a timm model, from which a run or a site builds it without a download."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from fedtemper.config.types import Positive, Schema

TIMM_PREFIX = "timm:"

Finetune = Literal["none", "head", "lora", "full"]
_Word = Annotated[str, Field(pattern=r"^\w*$", max_length=200)]
_Scalar = bool | int | float | _Word | None
_LOADER_ARGUMENTS = ("pretrained", "checkpoint", "cache")


class BackboneConfig(Schema):
    """It holds no path, URL or module name, so a site may accept it from a coordinator.

    Attributes:
        architecture: A name in timm's registry.
        arguments: The keyword arguments that a hub repository gives that architecture.
        mean: Subtracted from each channel.
        std: Divides each channel.
        input_size: The height and width to which the network resizes its input.
        finetune: What the rounds train. None for a model with timm's own classifier, such as one from
            scratch.
        stage_count: The number of blocks or stages in the whole backbone.
        depths: The candidate numbers of blocks or stages to keep.
        depth: The number that is kept, or None until the closed-form head has chosen it.
        has_closed_form_head: Whether the run starts by fitting that head.
        weights_digest: Of the tensors in the run's backbone.safetensors.
    """

    architecture: _Word
    arguments: dict[_Word, _Scalar | tuple[_Scalar, ...]] = {}  # noqa: RUF012 (pydantic copies it)
    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    input_size: tuple[PositiveInt, PositiveInt]
    finetune: Finetune | None = None
    stage_count: PositiveInt = 1
    depths: Annotated[tuple[PositiveInt, ...], Field(max_length=8)] = ()
    depth: PositiveInt | None = None
    has_closed_form_head: bool = False
    weights_digest: _Word | None = None

    @field_validator("arguments")
    @classmethod
    def _reject_loader_arguments(cls, arguments: dict[str, object]) -> dict[str, object]:
        if names := [name for name in arguments if name.startswith(_LOADER_ARGUMENTS)]:
            raise ValueError(f"the argument {names[0]} would load a file")
        return arguments

    @property
    def is_probe(self) -> bool:
        return self.finetune == "none"

    @property
    def is_head_pending(self) -> bool:
        return self.has_closed_form_head and self.depth is None


def is_timm_name(model: object) -> bool:
    return isinstance(model, str) and model.startswith(TIMM_PREFIX)
