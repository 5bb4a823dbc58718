"""One leaf of a raw observation, [B, *shape], as the float32 tensor that a model sees."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from torchpolicy.config.schema import ModelConfig
from torchpolicy.config.targets import is_built_in
from torchpolicy.errors import UserError
from torchpolicy.spaces.leaves import Leaf, categories
from torchpolicy.spaces.normalizer import Normalizer

MAX_CATEGORIES = 100_000
SMALLEST_IMAGE = 8  # smaller grids usually hold symbols, which learn better normalised and flat


class Preprocessor(nn.Module):
    shape: tuple[int, ...]  # of one encoded row


class Vector(Preprocessor):
    """Flattened, and standardised to within 10 deviations if there is a normaliser."""

    def __init__(self, leaf: Leaf, normalize: bool) -> None:
        super().__init__()
        self._size = math.prod(leaf.shape)
        self.shape = (self._size,)
        # Wide types are centred before they are narrowed, or a large offset would eat their digits.
        fits = np.can_cast(leaf.dtype, np.float32)
        self._dtype = torch.float32 if fits else torch.float64
        self.normalizer = Normalizer(self._size, self._dtype) if normalize else None

    def forward(self, raw: Tensor) -> Tensor:
        flat = raw.reshape(-1, self._size).to(self._dtype)
        if self.normalizer is not None:
            flat = self.normalizer(flat).clamp_(-10.0, 10.0)
        return flat.float()


class OneHot(Preprocessor):
    values: Tensor
    owners: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        counts, starts = categories(space)
        check_category_count(space)
        self.shape, self._choices = (int(counts.sum()),), len(counts)
        values = np.concatenate([np.arange(n) + s for n, s in zip(counts, starts, strict=True)])
        owners = np.repeat(np.arange(len(counts)), counts)
        self.register_buffer("values", torch.tensor(values), persistent=False)
        self.register_buffer("owners", torch.tensor(owners), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        flat = raw.reshape(-1, self._choices).long()
        spread = flat if self._choices == 1 else flat.index_select(1, self.owners)
        return (spread == self.values).float()


class Image(Vector):
    """[B, channels, height, width]. Frames become channels.

    It is standardised as a vector is, or else has the space's bounds at 0 and 1.
    """

    def __init__(self, leaf: Leaf, normalize: bool, layout: torch.memory_format) -> None:
        super().__init__(leaf, normalize)
        self._layout, self._raw_shape = layout, leaf.shape
        self._channels_last = _channels_last(leaf.shape)
        height, width = _height_and_width(leaf.shape)
        self.shape = (math.prod(leaf.shape) // (height * width), height, width)
        low, high = _bounds(leaf)
        by_bounds = 0 < high - low < 1e30 and not normalize
        self._low: float = low if by_bounds else 0
        self._range: float = high - low if by_bounds else 1

    def forward(self, raw: Tensor) -> Tensor:
        if self.normalizer is not None:
            raw = super().forward(raw).reshape(-1, *self._raw_shape)
        if self._channels_last:
            raw = raw.movedim(-1, -3)
        pixels = raw.reshape(-1, *self.shape)
        pixels = pixels.to(torch.float32, copy=True, memory_format=self._layout)
        return (pixels.sub_(self._low) if self._low else pixels).div_(self._range)


def preprocessor(leaf: Leaf, config: ModelConfig) -> Preprocessor:
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        return OneHot(leaf.space)
    normalize = config.normalize_observations and leaf.is_box
    if not is_image(leaf, config.encoder):
        return Vector(leaf, normalize)
    low, high = _bounds(leaf)
    has_pixel_bounds = low >= -1 and high <= 255  # others say little of the values' real size
    # Convolutions run a third faster on channels-last memory, but it would break `.view`.
    layout = torch.channels_last if is_built_in(config) else torch.contiguous_format
    return Image(leaf, normalize and config.normalize_images and not has_pixel_bounds, layout)


def _bounds(leaf: Leaf) -> tuple[float, float]:
    return (float(leaf.space.low.min()), float(leaf.space.high.max())) if leaf.is_box else (0, 1)


def check_category_count(space: spaces.Space) -> None:
    if categories(space)[0].sum() > MAX_CATEGORIES:
        raise UserError(
            f"{space} has more than {MAX_CATEGORIES:,} values.\n"
            "Split it into a MultiDiscrete of smaller choices, or use a Box."
        )


def is_image(leaf: Leaf, encoder: str) -> bool:
    if encoder == "mlp" or not 2 <= len(leaf.shape) <= 4:
        return False
    if encoder == "cnn":
        return True
    # A float matrix is far more often a table or a stack of vectors than a picture.
    pictorial = len(leaf.shape) > 2 or leaf.dtype == np.uint8
    return pictorial and min(_height_and_width(leaf.shape)) >= SMALLEST_IMAGE


def _channels_last(shape: tuple[int, ...]) -> bool:
    """Height equals width where two axes are equal; otherwise the channels are the shorter end."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    if (first == middle) != (middle == last) and middle > 4:
        return first == middle
    return last < first


def _height_and_width(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if _channels_last(shape) else shape[-2:]
