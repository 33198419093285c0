"""A directory with a small model for each kind of result."""

from onnx import helper

from tests.support.model_directories import (
    make_model,
    write_detection_model,
    write_embedding_model,
    write_image_model,
    write_tensor_model,
)

COLOUR_LABELS = ["<img src=x onerror=alert(1)>", 'gr"een', "blüe"]


def write_task_repository(root):
    """Each output of `colours`, `regions` and `depth` is a channel or a mean of the image."""
    image = {"image": ("f4", ["N", 3, 16, 16])}
    for name, task, node_type, attributes, shape in (
        ("colours", "classification", "ReduceMean", {"axes": [2, 3], "keepdims": 0}, [3]),
        ("regions", "segmentation", "Identity", {}, [3, 16, 16]),
        ("depth", "depth", "ReduceMean", {"axes": [1], "keepdims": 0}, [16, 16]),
    ):
        node = helper.make_node(node_type, ["image"], ["output"], **attributes)
        graph = make_model([node], image, {"output": ("f4", ["N", *shape])})
        extra_toml = "" if task == "depth" else 'labels = "labels.txt"'
        write_image_model(root / name, graph, task=task, extra_toml=extra_toml, std=50)
        (root / name / "labels.txt").write_text("\n".join(COLOUR_LABELS), encoding="utf-8")
    write_detection_model(root / "objects", "yolov8")
    write_embedding_model(root / "embedder")
    node = helper.make_node("Neg", ["x"], ["y"])
    write_tensor_model(root / "negate", make_model([node], {"x": ("f4", [2])}, {"y": ("f4", [2])}))
    (root / "broken").mkdir()
    (root / "broken/model.toml").write_text("format = 1\n")
    return root
