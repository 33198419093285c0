"""Exports Ultralytics' architectures with seeded random weights. Runs in Ultralytics' environment.

Usage: ultralytics_exports.py OUTPUT_DIRECTORY EXPORTS PHOTO...

EXPORTS is a JSON object. Each key names an ONNX file, and its value has `model`, an architecture
such as "yolo11n-seg", and the arguments of `export`. With `"shallow": true`, five convolutions
replace the layers before the head, so that the export takes a fraction of the time. Each export's
checkpoint is written beside it. The weights are scaled to give a few detections in each PHOTO.
"""

import functools
import json
import math
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
import yaml
from torch import nn
from ultralytics import RTDETR, YOLO
from ultralytics.data.augment import LetterBox
from ultralytics.nn.tasks import yaml_model_load

STEEPEST_SILU_INPUT = 2.4
THRESHOLD_LOGIT = math.log(0.25 / 0.75)


def write_shallow_architecture(name, path):
    config = yaml_model_load(f"{name}.yaml")
    _, _, head, arguments = config["head"][-1]
    layers = [[-1, 1, "Conv", [channels, 3, 2]] for channels in (32, 64, 192, 192, 192)]
    if head == "RTDETRDecoder":
        arguments = [*arguments[:1], 32, 30, 4, 4, 1, 64]  # A small decoder with 30 queries.
    sources = {"Classify": -1, "SemanticSegment": [2, 3]}.get(head, [2, 3, 4])
    config |= {"backbone": layers, "head": [[sources, 1, head, arguments]]}
    path.write_text(yaml.safe_dump(config))
    return path


def randomise_weights(network, images):
    """Makes the outputs depend on the image, without amplifying rounding errors or outliers."""
    hooks = []
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d) and not name.endswith("dfl.conv"):
            hooks.append(module.register_forward_pre_hook(randomise_convolution))
        elif isinstance(module, nn.ConvTranspose2d):
            weight = module.weight.data
            weight.copy_(torch.randn(*weight.shape[:2], 1, 1) / len(weight) ** 0.5)
        elif isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
            module.bias.data.zero_()
        elif isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.data.fill_(STEEPEST_SILU_INPUT)
            module.train()
    network(images)
    network.eval()
    for hook in hooks:
        hook.remove()


def randomise_convolution(layer, inputs):
    """No tap responds to the mean of `inputs`, so zero padding creates no edge."""
    weight = layer.weight.data
    if layer.groups > 1:
        nn.init.dirac_(weight, layer.groups)
        return
    # The term that all taps share makes features and masks smooth.
    weight.copy_(torch.randn(*weight.shape[:2], 1, 1) + torch.randn_like(weight))
    direction = nn.functional.normalize(inputs[0].mean(dim=(0, 2, 3)), dim=0).view(1, -1, 1, 1)
    weight -= (weight * direction).sum(1, keepdim=True) * direction
    weight /= weight[0].numel() ** 0.5


def calibrate_head(network, images, candidate_count):
    """Scales the last layers, so that an image has up to `candidate_count` candidates a stride."""
    head = network.model[-1]

    def calibrate_layer(name, layer, _, output):
        values = (output.movedim(1, -1) if isinstance(layer, nn.Conv2d) else output).flatten(0, -2)
        is_box = "cv2" in name
        gain, means = (0.5 if is_box else 1) / values.std(0), values.mean(0)
        layer.weight.data *= gain.view(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.data = (layer.bias.data - means) * gain
        if is_box:  # The distances to a box's edges average about three strides.
            bins = torch.arange(head.reg_max).repeat(4)
            layer.bias.data += -((bins - 3.0) ** 2) / 8 if head.reg_max > 1 else 3
        elif "cv3" in name or "dec_score_head" in name:
            best = ((values - means) * gain).amax(1).sort(descending=True).values
            # On a fine grid, a few photos would have all the extreme values.
            count = int(candidate_count * len(images) * min(1, 400 * len(images) / len(best)))
            threshold = best[min(count, len(best) // 4)]
            layer.bias.data += THRESHOLD_LOGIT - threshold

    hooks = [
        layer.register_forward_hook(functools.partial(calibrate_layer, name))
        for name, layer in head.named_modules()
        if (isinstance(layer, nn.Conv2d) and layer.bias is not None and "proto" not in name)
        or (isinstance(layer, nn.Linear) and name.startswith(("linear", "dec_score_head")))
    ]
    network(images)
    for hook in hooks:
        hook.remove()


def export_model(
    path, photo_paths, model, shallow=False, imgsz=640, candidate_count=12, **arguments
):
    torch.manual_seed(0)
    architecture = f"{model}.yaml"
    if shallow:
        architecture = write_shallow_architecture(model, path.with_name(f"shallow-{model}.yaml"))
    library_model = (RTDETR if "rtdetr" in model else YOLO)(architecture)
    letterbox = LetterBox(imgsz)
    photos = np.stack([letterbox(image=cv2.imread(photo))[..., ::-1] for photo in photo_paths])
    images = torch.from_numpy(photos).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        randomise_weights(library_model.model.eval(), images[:: 1 + len(images) // 16])
        calibrate_head(library_model.model, images, candidate_count)
    library_model.model.pt_path = str(path.with_suffix(".pt"))  # It names the export.
    checkpoint = {"model": library_model.model, "train_args": {"task": library_model.task}}
    torch.save(checkpoint, library_model.model.pt_path)
    library_model.export(format="onnx", imgsz=imgsz, **arguments)
    round_weights(path)


def round_weights(path):
    """Random weights cancel large means, so an FP16 engine's rounding would shift every score."""
    model = onnx.load(path)
    names = {name for node in model.graph.node if node.op_type == "Conv" for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            values = onnx.numpy_helper.to_array(tensor)
            rounded = values.astype(np.float16).astype(values.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(rounded, tensor.name))
    onnx.save(model, path)


if __name__ == "__main__":
    for file_stem, settings in json.loads(sys.argv[2]).items():
        export_model(Path(sys.argv[1], f"{file_stem}.onnx"), sys.argv[3:], **settings)
