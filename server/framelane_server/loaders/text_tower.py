"""Reads and writes the files that a zero-shot model has beside its image tower."""

from __future__ import annotations

from pathlib import Path

from framelane_server.common.errors import ModelError
from framelane_server.graphs.reader import read_graph
from framelane_server.loaders.model_config import read_text
from framelane_server.model import TextTower

TEXT_GRAPH_FILE = "text.onnx"
TOKENIZER_FILE = "tokenizer.json"


def read_text_tower(directory: Path) -> TextTower:
    for name in (TEXT_GRAPH_FILE, TOKENIZER_FILE):
        if not (directory / name).is_file():
            raise ModelError(f"{name} is missing: a zero-shot model needs it beside its network")
    graph = read_graph(directory / TEXT_GRAPH_FILE, ())
    return TextTower(graph, read_text(directory / TOKENIZER_FILE))


def write_text_tower(tower: TextTower, directory: Path) -> None:
    (directory / TEXT_GRAPH_FILE).write_bytes(tower.graph.SerializeToString())
    (directory / TOKENIZER_FILE).write_text(tower.tokenizer, encoding="utf-8")
