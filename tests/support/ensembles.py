"""Ensemble directories, and the separate calls that an ensemble's results must equal."""

import json
from pathlib import Path

import numpy as np
import tomlkit

from framelane import File, Pixels


def write_ensemble(directory, *steps, **settings):
    """Write an ensemble's model.toml. Each of `steps` is a dictionary of its keys."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    table = {"format": 1, "task": "ensemble", **settings, "steps": list(steps)}
    (directory / "model.toml").write_text(tomlkit.dumps(table), encoding="utf-8")
    return directory


def create_block_image(seed, width=160, height=120):
    """Return RGB pixels in random 8 × 8 blocks, so that no two images have similar crops."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return blocks.repeat(8, axis=0).repeat(8, axis=1)


def infer_regions(client, image, regions, model, **options):
    """Return a prediction for each of `regions` of a file's bytes or an array."""
    if not regions:
        return []
    frame_type = File if isinstance(image, bytes) else Pixels
    (result,) = client.infer([frame_type(image, regions=regions)], model, **options)
    assert result.error is None, result.error
    return result.predictions


def assert_similar(actual, expected, tolerance=1e-3):
    """Compare two predictions, ignoring their steps."""

    def split_numbers(prediction):
        numbers = []

        def remove_steps(pairs):
            return {key: value for key, value in pairs if key not in ("steps", "crops_truncated")}

        text = json.dumps(
            json.loads(json.dumps(prediction.to_dict()), object_pairs_hook=remove_steps)
        )
        rest = json.loads(text, parse_float=numbers.append)
        return rest, np.array(numbers, float)

    (actual_rest, actual_numbers), (rest, numbers) = map(split_numbers, (actual, expected))
    assert actual_rest == rest
    np.testing.assert_allclose(actual_numbers, numbers, rtol=tolerance, atol=tolerance)
