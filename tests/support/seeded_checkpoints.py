"""Saves Transformers' own architectures with seeded random weights. PyTorch is imported lazily.

The libraries' initial weights give nearly the same outputs for every image, so they are replaced.
"""

import json
import string

import numpy as np

from tests.support.reference import create_test_image

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_TRANSFORMER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LABELS = {"id2label": {index: f"class {index}" for index in range(7)}}


def save_seeded_network(directory, network, processor):
    """`processor` is the content of preprocessor_config.json."""
    import torch

    torch.manual_seed(0)
    for name, weight in network.state_dict().items():
        if not weight.is_floating_point() or name.endswith(("scale", ".up", "logit_bias")):
            continue
        if "position_embedding" in name or "token" in name:
            weight.normal_(std=0.5)
        elif weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        elif name.endswith("bias") and "sampling_offsets" not in name:
            weight.normal_(std=0.1)  # Without these, padding would stay at zero by itself.
        if name.endswith("sampling_offsets.weight"):
            weight *= 0.1  # Larger offsets amplify rounding errors.
        if name.startswith("head.conv3."):
            weight.abs_()  # Depth Anything's last layer, whose output must pass a ReLU.
    if any(hasattr(module, "running_mean") for module in network.modules()):
        _calibrate_network(network)
    network.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def _calibrate_network(network):
    """Centres each layer's values on some images, or a constant would soon dominate them."""
    import torch

    def set_statistics(module, inputs):
        module.running_var, module.running_mean = torch.var_mean(inputs[0], (0, 2, 3))

    def centre_output(module, _, output):
        mean = output.flatten(0, -2).mean(0)
        module.bias -= mean
        return output - mean

    for name, module in network.named_modules():
        if hasattr(module, "running_mean"):
            if network.config.model_type == "d_fine":
                # Its many activations then stay nearly linear, and amplify rounding errors less.
                module.bias.data += 2
            module.register_forward_pre_hook(set_statistics)
        elif isinstance(module, torch.nn.Linear) and "sampling_offsets" not in name:
            module.register_forward_hook(centre_output)
    pixels = np.array([create_test_image(256, 256, seed) for seed in range(4)], np.float32)
    with torch.no_grad():
        network.eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)


def save_yolos(directory):
    import transformers

    config = transformers.YolosConfig(
        image_size=[64, 96], num_detection_tokens=9, intermediate_size=64, **_TRANSFORMER, **_LABELS
    )
    size = {"shortest_edge": 96, "longest_edge": 205}
    processor = {"image_processor_type": "YolosImageProcessor", "size": size}
    return save_seeded_network(directory, transformers.YolosForObjectDetection(config), processor)


def save_rt_detr(directory, prefix="RTDetr"):
    """`prefix` starts the names of the classes: RTDetr, RTDetrV2 or DFine."""
    import transformers

    channels = [16, 24, 32, 40]
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=16,
        hidden_sizes=channels,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    if prefix == "DFine":
        backbone = transformers.HGNetV2Config(
            hidden_sizes=channels,
            stem_channels=[3, 8, 8],
            stage_in_channels=[8, *channels[:-1]],
            stage_mid_channels=[8] * 4,
            stage_out_channels=channels,
            stage_num_blocks=[1] * 4,
            stage_numb_of_layers=[1] * 4,
            out_indices=[2, 3, 4],
        )
    config = getattr(transformers, f"{prefix}Config")(
        backbone_config=backbone,
        encoder_in_channels=channels[1:],
        decoder_in_channels=[32] * 3,
        **dict.fromkeys(
            ("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 32
        ),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
        decoder_layers=2,
        num_queries=126,  # Every cell. With random weights, rounding would change a selection.
        **_LABELS,
    )
    network = getattr(transformers, f"{prefix}ForObjectDetection")(config)
    size = {"height": 64, "width": 96}
    processor = {"image_processor_type": "RTDetrImageProcessor", "size": size}
    return save_seeded_network(directory, network, processor)


def save_segformer(directory, config=None, size=96):
    import transformers

    config = config or transformers.SegformerConfig(
        hidden_sizes=[8, 16, 20, 32], depths=[1] * 4, decoder_hidden_size=32, **_LABELS
    )
    # The keys of the published checkpoints.
    processor = {"feature_extractor_type": "SegformerFeatureExtractor", "size": size}
    network = transformers.SegformerForSemanticSegmentation(config)
    return save_seeded_network(directory, network, processor | {"reduce_labels": True})


def save_depth_anything(directory, config=None, size=70):
    import transformers

    config = config or transformers.DepthAnythingConfig(
        backbone_config=transformers.Dinov2Config(
            **_TRANSFORMER | {"num_hidden_layers": 4},
            image_size=size,
            out_indices=[1, 2, 3, 4],
            reshape_hidden_states=False,
        ),
        reassemble_hidden_size=32,
        neck_hidden_sizes=[8, 8, 16, 16],
        fusion_hidden_size=16,
        head_hidden_size=8,
    )
    network = transformers.DepthAnythingForDepthEstimation(config)
    processor = {
        "image_processor_type": "DPTImageProcessor",
        "size": {"height": size, "width": size},
        "keep_aspect_ratio": True,
        "ensure_multiple_of": 14,
    }
    return save_seeded_network(directory, network, processor | IMAGENET)


def save_zero_shot(directory, prefix):
    """`prefix` is CLIP or Siglip. Both get a CLIP tokenizer with a token for each letter."""
    import torch
    import transformers

    tokens = [character + end for end in ("", "</w>") for character in string.ascii_lowercase + "."]
    tokens += "<|startoftext|>", "<|endoftext|>"
    tokenizer = transformers.CLIPTokenizer(
        {token: index for index, token in enumerate(tokens)},
        model_input_names=["input_ids", *["attention_mask"] * (prefix == "CLIP")],
    )
    sizes = _TRANSFORMER | {"intermediate_size": 64}
    text = {"vocab_size": len(tokens), "eos_token_id": len(tokens) - 1}
    config = getattr(transformers, f"{prefix}Config")(
        text_config=sizes | text, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    network = getattr(transformers, f"{prefix}Model")(config)
    with torch.no_grad():
        network.logit_scale.fill_(2.5)
        if prefix == "Siglip":
            network.logit_bias.fill_(-1)
    tokenizer.save_pretrained(directory)
    size = {"shortest_edge": 32} if prefix == "CLIP" else {"height": 32, "width": 32}
    processor = {"image_processor_type": f"{prefix}ImageProcessor", "size": size, "crop_size": 32}
    return save_seeded_network(directory, network, processor)
