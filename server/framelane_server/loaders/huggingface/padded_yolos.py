"""Makes the outputs of Transformers' YOLOS independent of an image's padding."""

from __future__ import annotations

from typing import Any

import torch

from framelane_server.loaders.huggingface.padding import (
    Grid,
    PaddedVisionTransformer,
    interpolate_positions,
)


class PaddedYolos(PaddedVisionTransformer):
    def add_hooks(self) -> None:
        self.replace_attention(self.network.vit)

    @property
    def size_multiple(self) -> int:  # type: ignore[override]
        return int(self.network.config.patch_size)

    def forward(self, pixel_values: Any, pixel_mask: Any) -> tuple[Any, Any]:
        network, grid = self.network, self.measure_patches(pixel_mask)
        embeddings, encoder = network.vit.embeddings, network.vit.encoder
        query_count = network.config.num_detection_tokens
        self.mask_attention(grid, 1, query_count)
        patches = embeddings.patch_embeddings.projection(pixel_values).flatten(2).transpose(1, 2)
        tokens = _join_tokens(embeddings.cls_token, patches, embeddings.detection_tokens)
        # The input of each layer gets position embeddings, if the model has them for it.
        tables = [embeddings.position_embeddings]
        if encoder.interpolation is not None:
            tables += list(encoder.interpolation.mid_position_embeddings)
        for index, layer in enumerate(encoder.layer):
            if index < len(tables):
                tokens = tokens + self._resize_positions(tables[index], grid)
            tokens = layer(tokens)
        queries = network.vit.layernorm(tokens[:, -query_count:])
        return network.class_labels_classifier(queries), network.bbox_predictor(queries).sigmoid()

    def _resize_positions(self, table: Any, grid: Grid) -> Any:
        config = self.network.config
        end = -config.num_detection_tokens
        height, width = (side // config.patch_size for side in config.image_size)
        patches = interpolate_positions(table[0, 1:end].reshape(height, width, -1), grid)
        return _join_tokens(table[:, :1], patches, table[:, end:])


def _join_tokens(first: Any, patches: Any, last: Any) -> Any:
    """`first` and `last` are shared by the batch."""
    first, last = (tokens.expand(patches.shape[0], -1, -1) for tokens in (first, last))
    return torch.cat((first, patches, last), 1)
