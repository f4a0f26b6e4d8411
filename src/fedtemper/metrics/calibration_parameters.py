"""What turns a network's logits into probabilities and a class."""

from pydantic import NonNegativeInt

from fedtemper.config.types import OperatingPoint, Positive, Schema


class CalibrationParameters(Schema):
    """`scale * logits + bias` are calibrated logits. With `offset` added too, their argmax is the class."""

    scale: Positive
    bias: tuple[float, ...]
    offset: tuple[float, ...]
    operating_point: OperatingPoint
    validation_images: NonNegativeInt
    doubt: str | None = None  # why the operating point may not hold
