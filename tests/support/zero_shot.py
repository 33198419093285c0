"""A tiny zero-shot model, whose embeddings a test can compute itself."""

import json

import numpy as np
import onnx
from onnx import helper
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.model_directories import create_reshape_graph, make_model, write_image_model

WORDS = ["[PAD]", "[END]", "[UNKNOWN]", "a", "photo", "of", *(f"w{index}" for index in range(200))]
TEXT_LENGTH, EMBEDDING_SIZE = 8, 48
WORD_VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), EMBEDDING_SIZE)).astype("f4")
LOGIT_SCALE, LOGIT_BIAS = 20.0, -2.0


def compute_text_embedding(text):
    """Return the sum of the vectors of the words, the end token and the padding."""
    words = [*text.split(), "[END]"]
    words += ["[PAD]"] * (TEXT_LENGTH - len(words))
    return WORD_VECTORS[[WORDS.index(word) for word in words]].sum(axis=0, dtype=np.float64)


def compute_scores(image_embedding, labels, activation="softmax"):
    texts = np.array([compute_text_embedding(f"a photo of {label}") for label in labels])
    norms = np.linalg.norm(texts, axis=1) * np.linalg.norm(image_embedding)
    powers = np.exp(LOGIT_SCALE * (texts @ image_embedding) / norms + LOGIT_BIAS)
    return powers / (powers.sum() if activation == "softmax" else 1 + powers)


def write_zero_shot_model(
    directory, activation="softmax", labels=(), extra_toml="", size=EMBEDDING_SIZE, padding=True
):
    """Write a model whose image embedding is the first `size` values of 4 × 4 RGB, minus 128."""
    table = (
        f'[zero_shot]\nactivation = "{activation}"\ntemplate = "a photo of {{}}"\n'
        f"logit_scale = {LOGIT_SCALE}\nlogit_bias = {LOGIT_BIAS}\n"
        f"candidate_labels = {json.dumps(list(labels))}"
    )
    graph = create_reshape_graph(4, 4, {"embedding": (size,)})
    extra_toml = f'precision = "fp32"\n{extra_toml}\n{table}'
    write_image_model(directory, graph, task="zero_shot", extra_toml=extra_toml, mean=128)
    nodes = [
        helper.make_node("Gather", ["vectors", "input_ids"], ["tokens"]),
        helper.make_node("ReduceSum", ["tokens", "axes"], ["embedding"], keepdims=0),
    ]
    text_graph = make_model(
        nodes,
        {"input_ids": ("int64", ["N", TEXT_LENGTH])},
        {"embedding": ("float32", ["N", EMBEDDING_SIZE])},
        {"vectors": WORD_VECTORS, "axes": np.array([1])},
    )
    onnx.save(text_graph, directory / "text.onnx")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNKNOWN]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A [END]", None, [("[END]", 1)])
    if padding:
        tokenizer.enable_padding(pad_id=0)
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory
