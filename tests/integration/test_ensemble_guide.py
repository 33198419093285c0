"""Runs the examples in docs/guides/ensembles.md, with small models under the same names."""

import json
import re
import shlex

from PIL import Image

from tests.integration.test_docs import read_code_blocks, run_examples
from tests.support.clients import run_cli
from tests.support.ensembles import create_block_image
from tests.support.harness import Server
from tests.support.model_directories import write_embedding_model, write_tiny_resnet
from tests.support.tiled_models import write_small_box_detector

PAGE = "docs/guides/ensembles.md"


def test_the_guides_examples_run(tmp_path):
    root = tmp_path / "models"
    (write_small_box_detector(root / "detr") / "labels.txt").write_text("cat\ndog\n")
    write_tiny_resnet(root / "resnet50")
    write_embedding_model(root / "dinov2")
    for name, text in zip(("pets", "survey"), read_code_blocks(PAGE, "toml"), strict=True):
        (root / name).mkdir()
        (root / name / "model.toml").write_text(text)
    (tmp_path / "photos").mkdir()
    for name, width in ("street.jpg", 160), ("photos/a.jpg", 160), ("aerial.jpg", 1600):
        Image.fromarray(create_block_image(0, width, 3 * width // 4)).save(tmp_path / name)
    serve_command, *commands = (shlex.split(text)[1:] for text in read_code_blocks(PAGE, "sh"))
    commands.append(["infer", "aerial.jpg", "--model", "survey", "--format", "jsonl"])
    models = [root / argument.partition("=")[0] for argument in serve_command[1:]]
    with Server(*models, root / "survey", "--frontends", 0) as server:
        output = run_examples(PAGE, server, tmp_path)
        processes = [run_cli(*c, "--server", server.address, cwd=tmp_path) for c in commands]
    assert set(re.findall(r"(?m)^(\w+):", output)) == {"scene", "pet", "features", "tiled"}
    assert [process.returncode for process in processes] == [0, 0, 0]
    pets, survey = (json.loads(process.stdout)["detections"] for process in processes[::2])
    assert pets[0]["steps"].keys() == {"breed", "features"}
    assert len(survey) == output.count("tiled:") > len(pets)
    assert all("kind" in detection["steps"] for detection in survey)
    assert [len(list((tmp_path / name).rglob("*.jpg"))) for name in ("annotated", "tiles")] == [
        1,
        1,
    ]
