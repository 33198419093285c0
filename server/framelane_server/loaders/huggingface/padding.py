"""The base of the wrappers that make a network's outputs independent of an image's padding.

Part of the export subprocess. A wrapper computes, for each row of a padded batch, what the library
computes for that image alone, so images of different sizes can share a batch and an engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from framelane_server.common.errors import ModelError

MASKED_SCORE = -30_000.0  # Softmax maps this attention score to 0, and it fits in float16.
_ATTENTION_NAME = "framelane_padded"
_TOLERANCE = 0.01
_MAX_TRACE_SIDE = 384
_CUBIC_A = -0.75  # As in PyTorch.
_CUBIC_SUPPORT = 2


class PaddedNetwork(torch.nn.Module):  # type: ignore[misc]
    """Accepts a padded image of any size and its binary mask. The image is at the top left."""

    size_multiple = 1

    def __init__(self, network: Any, max_size: Sequence[int]) -> None:
        """`max_size` is the largest input's height and width."""
        super().__init__()
        self.network, self.max_size = network, max_size

    def add_hooks(self) -> None:
        """Modifies the network, which then runs only through this wrapper."""
        raise NotImplementedError

    def compute_library_outputs(self, image: Any) -> Sequence[Any]:
        """Returns the unmodified network's outputs for an unpadded image."""
        output = self.network(image)
        return output.logits, output.pred_boxes

    def prepare_export(self) -> tuple[Any, Any]:
        """Adds the hooks and verifies them, since they depend on the library's internals.

        Returns a small padded image and its mask.
        """
        step = self.size_multiple
        height, width = (min(side, _MAX_TRACE_SIDE) // step for side in self.max_size)
        size = max(1, height // 3) * step, max(1, width // 2) * step
        image = torch.randn(1, 3, *size, generator=torch.manual_seed(0))
        padding = 0, width * step - size[1], 0, height * step - size[0]
        canvas, mask = (torch.nn.functional.pad(x, padding) for x in (image, image[:, 0] * 0 + 1))
        expected_outputs = self.compute_library_outputs(image)
        self.add_hooks()
        for actual, expected in zip(self(canvas, mask), expected_outputs, strict=True):
            scale = min(1, float(expected.abs().max()))
            if not torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale):
                raise ModelError(
                    "padding changes this model's outputs: it needs its family's usual backbone"
                )
        return canvas, mask


class Axis(NamedTuple):
    """The rows or the columns of a padded feature map."""

    lengths: Any  # Without the padding, for each image: float32 (batch, 1).
    padded_length: Any  # An integer, which is a tensor while tracing.

    def scale_length(self, factor: float) -> Axis:
        """A `factor` below 1 is a strided convolution, which rounds the length up."""
        if factor >= 1:
            return Axis(self.lengths * int(factor), self.padded_length * int(factor))
        stride = int(1 / factor)
        return Axis(torch.ceil(self.lengths / stride), (self.padded_length + stride - 1) // stride)

    def list_indices(self) -> Any:
        return torch.arange(self.padded_length).float()[None]

    def compute_mask(self) -> Any:
        """Returns float32 (batch, padded_length), which is 0 for padding."""
        return (self.list_indices() < self.lengths).float()


type Grid = tuple[Axis, Axis]  # The rows, then the columns.


def compute_grid_mask(grid: Grid) -> Any:
    return grid[0].compute_mask()[:, :, None] * grid[1].compute_mask()[:, None]


def apply_weights(features: Any, row_weights: Any, column_weights: Any) -> Any:
    """Resizes (batch, height, width, channels) by each image's (output, input) matrices.

    The Resize operator cannot: it has one scale for the whole batch.
    """
    features = column_weights[:, None] @ features
    return (row_weights @ features.flatten(2)).reshape(
        features.shape[0], row_weights.shape[1], features.shape[2], -1
    )


class PaddedVisionTransformer(PaddedNetwork):
    """Hides the padding's patches from attention, and fits position embeddings to each image."""

    def measure_patches(self, pixel_mask: Any) -> Grid:
        """A patch that is partly padding does not count, as the library would drop its pixels."""
        step = self.size_multiple
        patches = pixel_mask[:, step - 1 :: step, step - 1 :: step]
        return (
            Axis(patches[:, :, 0].sum(1, keepdim=True), patches.shape[1]),
            Axis(patches[:, 0].sum(1, keepdim=True), patches.shape[2]),
        )

    def mask_attention(self, grid: Grid, leading_count: int, trailing_count: int) -> None:
        """The counts are of the other tokens, before and after the patches."""
        scores = (1 - compute_grid_mask(grid).flatten(1)) * MASKED_SCORE
        scores = torch.nn.functional.pad(scores, (leading_count, trailing_count))
        self._key_scores = scores[:, None, None]

    def replace_attention(self, transformer: Any) -> None:
        import transformers

        transformers.AttentionInterface.register(_ATTENTION_NAME, self._compute_attention)
        transformer.config._attn_implementation = _ATTENTION_NAME

    def _compute_attention(
        self, _: Any, query: Any, key: Any, value: Any, *__: Any, scaling: float, **___: Any
    ) -> tuple[Any, None]:
        scores = query @ key.transpose(2, 3) * scaling + self._key_scores
        return (scores.softmax(-1) @ value).transpose(1, 2), None


def interpolate_positions(table: Any, grid: Grid) -> Any:
    """Resizes a (height, width, channels) table bicubically, to (batch, patches, channels)."""
    # Replicating the edges replaces the clamping of indices.
    indices = [torch.arange(-_CUBIC_SUPPORT, int(n) + _CUBIC_SUPPORT) for n in table.shape[:2]]
    sizes, weights = [int(n) for n in table.shape[:2]], []
    table = table[indices[0].clamp(0, sizes[0] - 1)][:, indices[1].clamp(0, sizes[1] - 1)]
    for axis, size, taps in zip(grid, sizes, indices, strict=True):
        positions = (axis.list_indices() + 0.5) * size / axis.lengths.clamp(min=1) - 0.5
        x, a = (positions[:, :, None] - taps.float()).abs().clamp(max=_CUBIC_SUPPORT), _CUBIC_A
        inner, outer = ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
        weights.append(torch.where(x < 1, inner, outer))
    return apply_weights(table[None], *weights).flatten(1, 2)
