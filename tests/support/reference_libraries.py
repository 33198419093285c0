"""Reference outputs from Transformers and timm. PyTorch is imported lazily."""

import importlib.util
import json

import numpy as np
import pytest

HAS_PYTORCH = all(map(importlib.util.find_spec, ("torch", "transformers", "timm")))
NO_PYTORCH_REASON = "no PyTorch: run make test-export"
# These libraries warn about each other. The server's own warnings stay errors.
IGNORE_LIBRARY_WARNINGS = pytest.mark.filterwarnings("ignore", "error:::framelane_server.*")
NEEDS_PYTORCH = [
    pytest.mark.skipif(not HAS_PYTORCH, reason=NO_PYTORCH_REASON),
    IGNORE_LIBRARY_WARNINGS,
]


def create_transform(directory):
    """Returns the library's function from a Pillow image to the network's input."""
    if _is_timm(directory):
        import timm.data

        settings = json.loads((directory / "config.json").read_text())["pretrained_cfg"]
        transform = timm.data.create_transform(
            **timm.data.resolve_data_config(pretrained_cfg=settings)
        )
        return lambda image: transform(image).numpy()

    processor = _load_processor(directory)
    return lambda image: np.asarray(processor(image)["pixel_values"][0])


def compute_logits(directory, images):
    """Returns the logits, or the embeddings of a timm model with no classifier."""
    return _compute_outputs(directory, images, "AutoModelForImageClassification", "logits")


def compute_embeddings(directory, images):
    return _compute_outputs(directory, images, "AutoModel", "pooler_output").reshape(
        len(images), -1
    )


def compute_detections(directory, images):
    """Runs each image unpadded. A query's row is class, score, left, top, right and bottom."""
    name, keys = "post_process_object_detection", ("labels", "scores", "boxes")
    results = _compute_results(directory, images, "AutoModelForObjectDetection", name, threshold=-1)
    return np.array([np.column_stack([result[key] for key in keys]) for result in results])


def compute_class_maps(directory, images):
    name = "post_process_semantic_segmentation"
    maps = _compute_results(directory, images, "AutoModelForSemanticSegmentation", name)
    return [np.asarray(each) for each in maps]


def compute_depth_maps(directory, images):
    name = "post_process_depth_estimation"
    results = _compute_results(directory, images, "AutoModelForDepthEstimation", name)
    return [np.asarray(result["predicted_depth"]) for result in results]


def compute_label_scores(directory, images, labels):
    """Returns the scores of Transformers' zero-shot pipeline, in the order of `labels`."""
    import transformers

    task, processor = "zero-shot-image-classification", _load_processor(directory)
    pipeline = transformers.pipeline(task, str(directory), image_processor=processor, device="cpu")
    results = pipeline(images, candidate_labels=labels)
    scores = [{item["label"]: item["score"] for item in result} for result in results]
    return np.array([[row[label] for label in labels] for row in scores])


def _compute_results(directory, images, auto_class, method_name, **options):
    """Runs each image alone, and post-processes it with the processor's `method_name`."""
    import torch
    import transformers

    network = getattr(transformers, auto_class).from_pretrained(directory)
    processor, results = _load_processor(directory), []
    for image in images:
        with torch.no_grad():
            output = network(processor(image, return_tensors="pt")["pixel_values"])
        post_process = getattr(processor, method_name)
        results += post_process(output, target_sizes=[image.size[::-1]], **options)
    return results


def _compute_outputs(directory, images, auto_class, name):
    import timm
    import torch
    import transformers

    if _is_timm(directory):
        network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    else:
        network = getattr(transformers, auto_class).from_pretrained(directory).float()
    inputs = torch.from_numpy(np.array([*map(create_transform(directory), images)]))
    with torch.no_grad():
        outputs = [network(batch) for batch in inputs.split(16)]
    return np.concatenate([getattr(output, name, output) for output in outputs])


def _load_processor(directory):
    import transformers

    return transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")


def _is_timm(directory):
    return "architecture" in json.loads((directory / "config.json").read_text())
