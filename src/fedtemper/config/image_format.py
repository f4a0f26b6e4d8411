"""The model's input format. It is stored with the model, so that prediction reads files as training did."""

from fedtemper.config.types import Schema

Window = tuple[float, float]
DECODER = 2


class IntensityScale(Schema):
    """Intensity statistics of high-bit-depth training images, used to detect inputs on another scale."""

    bits: int | None = None  # the depth to which images that declare theirs are stretched
    is_declared: bool = False  # all of them did
    is_hounsfield: bool = False
    darkest: float  # of the images' highest values, the lowest and the median
    usual: float
    top: float  # none of them was higher


class ImageFormat(Schema):
    channels: int
    height: int
    width: int
    window: Window | None = None  # for images deeper than 8 bits
    scale: IntensityScale | None = None
    decoder: int = DECODER

    @property
    def applies_corrections(self) -> bool:
        """Whether padding, transparency and 16-bit color are corrected, or are read as they are stored."""
        return self.decoder >= DECODER

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def to_size_settings(self) -> dict[str, object]:
        """Return the settings that resize other images to this shape."""
        return {"image_size": (self.height, self.width), "channels": self.channels}

    def __str__(self) -> str:
        category = {1: "grey", 3: "colour"}.get(self.channels, f"{self.channels}-channel")
        window = f", intensity window {self.window[0]:g} to {self.window[1]:g}" if self.window else ""
        return f"{self.height}x{self.width} {category}{window}"
