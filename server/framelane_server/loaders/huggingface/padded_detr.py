"""Makes the outputs of Transformers' DETR independent of an image's padding.

The library masks padding only in its attention layers, so padding leaks into the backbone's
features along the image's edges, and changes scores and boxes.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from framelane_server.loaders.huggingface.padding import MASKED_SCORE, PaddedNetwork

_SCALE_COUNT = 6
_MASK_KEYWORDS = "attention_mask", "encoder_attention_mask"
_SPATIAL_LAYER_TYPES = torch.nn.Conv2d, torch.nn.MaxPool2d


class PaddedDetr(PaddedNetwork):
    def forward(self, pixel_values: Any, pixel_mask: Any) -> tuple[Any, Any]:
        # A layer of stride 2 has an output for every other pixel, starting with the first.
        mask = pixel_mask[:, None]
        self._masks: dict[tuple[int, ...], Any] = {}
        for _ in range(_SCALE_COUNT):
            self._masks[_get_size(mask)] = mask
            mask = mask[:, :, ::2, ::2]
        output = self.network(pixel_values, pixel_mask)
        return output.logits, output.pred_boxes

    def add_hooks(self) -> None:
        model = self.network.model
        spatial_layers = []
        for module in model.backbone.modules():
            if type(module).__name__.endswith("FrozenBatchNorm2d"):
                module.forward = functools.partial(_apply_batch_norm, module)
            elif isinstance(module, _SPATIAL_LAYER_TYPES) and module.kernel_size != (1, 1):
                spatial_layers.append(module)
        for module in spatial_layers[1:]:  # The first layer's input is already zero-padded.
            module.register_forward_pre_hook(self._zero_padding)
        model.backbone.register_forward_hook(self._select_last_level)
        for module, key in zip((model.encoder, model.decoder), _MASK_KEYWORDS, strict=True):
            module.register_forward_pre_hook(functools.partial(_expand_mask, key), with_kwargs=True)

    def _zero_padding(self, _: Any, inputs: tuple[Any, ...]) -> Any:
        return inputs[0] * self._masks[_get_size(inputs[0])]

    def _select_last_level(self, _: Any, __: Any, levels: Any) -> list[tuple[Any, Any]]:
        features = levels[-1][0]
        return [(features, self._masks[_get_size(features)][:, 0])]


def _get_size(tensor: Any) -> tuple[int, ...]:
    return tuple(map(int, tensor.shape[-2:]))


def _expand_mask(key: str, _: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Passes a 4-D mask, which the library uses unchanged. Its own has tokens × tokens values."""
    return arguments, keywords | {key: ((1 - keywords[key]) * MASKED_SCORE)[:, None, None]}


def _apply_batch_norm(module: Any, x: Any) -> Any:
    """Applies batch norm in a form that the exporter folds into the preceding convolution."""
    statistics = module.running_mean, module.running_var
    return torch.nn.functional.batch_norm(x, *statistics, module.weight, module.bias, eps=1e-5)
