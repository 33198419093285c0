"""Makes the map of Transformers' Depth Anything independent of an image's padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface.padding import (
    Grid,
    PaddedVisionTransformer,
    apply_weights,
    compute_grid_mask,
    interpolate_positions,
)


class PaddedDepthAnything(PaddedVisionTransformer):
    """Its map has the size of the largest input, so that every bucket has the same output."""

    @property
    def size_multiple(self) -> int:  # type: ignore[override]
        return int(self.network.config.patch_size)

    def compute_library_outputs(self, image: Any) -> Sequence[Any]:
        return [self._pad_map(self.network(image).predicted_depth)]

    def add_hooks(self) -> None:
        backbone = self.network.backbone
        if backbone.config.model_type != "dinov2":
            raise ModelError(f"the backbone must be dinov2, not {backbone.config.model_type}")
        self.replace_attention(backbone)
        for module in self.network.neck.modules():
            if isinstance(module, torch.nn.Conv2d) and module.kernel_size != (1, 1):
                module.register_forward_pre_hook(lambda _, inputs: inputs[0] * self._mask)

    def forward(self, pixel_values: Any, pixel_mask: Any) -> tuple[Any]:
        head, patches = self.network.head, self.measure_patches(pixel_mask)
        levels = self._reassemble_levels(self._run_backbone(pixel_values, patches), patches)
        features, grid = self._fuse_levels(levels[::-1])[head.head_in_index]
        pixels = _scale_grid(patches, self.size_multiple)
        features = head.conv2(_resize_features(head.conv1(features), grid, pixels))
        depth = head.activation2(head.conv3(head.activation1(features))) * head.max_depth
        return (self._pad_map(depth[:, 0] * pixel_mask),)

    def _run_backbone(self, pixel_values: Any, grid: Grid) -> list[Any]:
        """Returns the tokens of each stage that the neck reads."""
        backbone = self.network.backbone
        embeddings = backbone.embeddings
        self.mask_attention(grid, 1, 0)
        table = embeddings.position_embeddings
        side = math.isqrt(int(table.shape[1]) - 1)
        patches = embeddings.patch_embeddings.projection(pixel_values).flatten(2).transpose(1, 2)
        patches = patches + interpolate_positions(table[0, 1:].reshape(side, side, -1), grid)
        class_token = (embeddings.cls_token + table[:, :1]).expand(patches.shape[0], -1, -1)
        stages = [torch.cat((class_token, patches), 1)]
        for layer in backbone.encoder.layer:
            stages.append(layer(stages[-1]))
        return [
            backbone.layernorm(tokens) if backbone.config.apply_layernorm else tokens
            for name, tokens in zip(backbone.stage_names, stages, strict=True)
            if name in backbone.out_features
        ]

    def _reassemble_levels(self, stages: list[Any], patches: Grid) -> list[tuple[Any, Grid]]:
        neck, factors, levels = self.network.neck, self.network.config.reassemble_factors, []
        parts = zip(stages, neck.reassemble_stage.layers, neck.convs, factors, strict=True)
        for tokens, layer, convolution, factor in parts:
            size = (axis.padded_length for axis in patches)
            features = tokens[:, 1:].reshape(-1, *size, int(tokens.shape[2])).permute(0, 3, 1, 2)
            self._select_mask(patches)
            features, grid = layer(features), _scale_grid(patches, factor)
            self._select_mask(grid)
            levels.append((convolution(features), grid))
        return levels

    def _fuse_levels(self, levels: list[tuple[Any, Grid]]) -> list[tuple[Any, Grid]]:
        """`levels` start with the coarsest. Each result has the next level's size."""
        targets = [*(grid for _, grid in levels[1:]), _scale_grid(levels[-1][1], 2)]
        fused: list[tuple[Any, Grid]] = []
        layers = self.network.neck.fusion_stage.layers
        for (features, grid), layer, target in zip(levels, layers, targets, strict=True):
            self._select_mask(grid)
            if fused:
                features = _run_residual_layer(layer.residual_layer1, features, fused[-1][0])
            # The library projects after it resizes, which is equivalent but costs more.
            features = layer.projection(layer.residual_layer2(features))
            fused.append((_resize_features(features, grid, target), target))
        return fused

    def _select_mask(self, grid: Grid) -> None:
        """The neck's convolutions then see zeros in the padding, as they do beyond an edge."""
        self._mask = compute_grid_mask(grid)[:, None]

    def _pad_map(self, depth: Any) -> Any:
        height, width = self.max_size
        padding = 0, width - depth.shape[2], 0, height - depth.shape[1]
        return torch.nn.functional.pad(depth, padding)


def _run_residual_layer(layer: Any, features: Any, addend: Any) -> Any:
    """Returns `layer(features) + addend`, with only one addition after the last convolution."""
    hidden = layer.convolution1(layer.activation1(features))
    return layer.convolution2(layer.activation2(hidden)) + (features + addend)


def _scale_grid(grid: Grid, factor: float) -> Grid:
    return grid[0].scale_length(factor), grid[1].scale_length(factor)


def _resize_features(features: Any, source: Grid, target: Grid) -> Any:
    """Resizes each image bilinearly with aligned corners, and zeroes its padding."""
    weights = []
    for old, new in zip(source, target, strict=True):
        positions = new.list_indices() * (old.lengths - 1) / (new.lengths - 1).clamp(min=1)
        distances = (positions[:, :, None] - old.list_indices()).abs()
        weights.append((1 - distances).relu() * new.compute_mask()[:, :, None])
    return apply_weights(features.permute(0, 2, 3, 1), *weights).permute(0, 3, 1, 2)
