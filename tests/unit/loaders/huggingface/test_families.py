"""The configuration of each family's checkpoints, without an export."""

import json

import pytest
import tokenizers

from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface.checkpoint import read_checkpoint_config
from framelane_server.loaders.huggingface.store import LocalCheckpointStore
from framelane_server.loaders.huggingface.tokenizer import read_tokenizer

DEPTH, YOLOS, RT_DETR = (
    "DepthAnythingForDepthEstimation",
    "YolosForObjectDetection",
    "RTDetrForObjectDetection",
)
DEPTH_SETTINGS = {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
BOUNDS = {"size": {"max_height": 640, "max_width": 640}}


def read_config(directory, architecture, processor, filename="preprocessor_config.json", **config):
    (directory / "config.json").write_text(json.dumps({"architectures": [architecture]} | config))
    (directory / filename).write_text(json.dumps(processor))
    return read_checkpoint_config(LocalCheckpointStore(directory))


@pytest.mark.parametrize(
    ("architecture", "processor", "buckets"),
    [
        ("DetrForObjectDetection", {}, "1088x800 1216x800 1334x800 800x1334 1334x1334"),
        (YOLOS, {"size": 512}, "688x512 912x512 1328x512 512x768 512x1328"),
        (DEPTH, DEPTH_SETTINGS, "518x518 700x518 924x518 1302x518 518x784 518x1302"),
    ],
)
def test_the_published_settings_give_the_documented_buckets(
    tmp_path, architecture, processor, buckets
):
    preprocess = read_config(tmp_path, architecture, processor).preprocess
    assert " ".join(f"{width}x{height}" for width, height in preprocess.buckets) == buckets


@pytest.mark.parametrize(
    ("size", "expected"),
    [((4000, 500), (1302, 168)), ((1, 9000), (14, 518)), ((1, 1), (518, 518))],
)
def test_an_extreme_image_is_scaled_to_a_bucket_in_whole_patches(tmp_path, size, expected):
    preprocess = read_config(tmp_path, DEPTH, DEPTH_SETTINGS).preprocess
    assert preprocess.compute_placement(*size) == (*expected, 0, 0)


@pytest.mark.parametrize(
    ("architecture", "processor", "message"),
    [
        (DEPTH, DEPTH_SETTINGS | {"ensure_multiple_of": 32}, "multiple of patch_size, 14"),
        (DEPTH, DEPTH_SETTINGS | {"do_pad": True, "size_divisor": 32}, "size_divisor must divide"),
        (DEPTH, {"size": {"shortest_edge": 518}}, "size must have height and width"),
        (YOLOS, {"pad_size": {"height": 1333, "width": 1333}}, "pad_size is not supported"),
        (YOLOS, {"image_processor_type": "DetrImageProcessor"}, "supported processors are Yolos"),
        (RT_DETR, BOUNDS, "size must be a table of .* with do_pad and pad_size"),
        (RT_DETR, BOUNDS | {"do_pad": True, "pad_size": 480}, "pad_size must be at least"),
        (RT_DETR, {"do_pad": True, "pad_size": 800}, "pad_size must equal the input size"),
    ],
)
def test_an_unsupported_processor_setting_is_named(tmp_path, architecture, processor, message):
    with pytest.raises(ModelError, match=f"preprocessor_config.json: .*{message}"):
        read_config(tmp_path, architecture, processor)


def test_the_image_processor_can_be_in_the_combined_file(tmp_path):
    processor = {"image_processor": {"size": 48, "crop_size": 40}}
    config = read_config(
        tmp_path, "CLIPModel", processor, "processor_config.json", model_type="clip"
    )
    assert (config.family.task, config.preprocess.shape) == ("zero_shot", (3, 40, 40))


def test_a_classifier_may_have_an_unused_text_config(tmp_path):
    architecture, processor = "SiglipForImageClassification", {"size": [32, 32]}
    config = read_config(tmp_path, architecture, processor, model_type="siglip", text_config={})
    assert config.family.task == "classification"


def load_tokenizer(directory, **changes):
    model = tokenizers.models.WordLevel({"<unk>": 0, "</s>": 1, "ab": 2}, "<unk>")
    tokenizers.Tokenizer(model).save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "SiglipTokenizer",
        "do_lower_case": True,
        "model_input_names": ["input_ids"],
        "pad_token": {"content": "</s>"},
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config | changes))
    text = read_tokenizer(LocalCheckpointStore(directory), "SiglipModel")
    return tokenizers.Tokenizer.from_str(text)


def test_the_tokenizer_gets_the_settings_of_its_transformers_class(tmp_path):
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.padding["pad_id"] == 1
    assert tokenizer.encode("<A/b\\]>").ids == [2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pad_token": "<pad>"}, "pad_token must be a token of tokenizer.json"),
        ({"model_input_names": ["input_ids", "attention_mask"]}, "without an attention mask"),
    ],
)
def test_an_unsupported_tokenizer_setting_is_named(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        load_tokenizer(tmp_path, **changes)
