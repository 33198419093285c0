"""Selects the loader for a `ModelSource`, from the files that it contains."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from framelane_server.common.config import get_default_cache_dir
from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface.checkpoint import load_checkpoint
from framelane_server.loaders.huggingface.store import CONFIG_FILE, LocalCheckpointStore
from framelane_server.loaders.model_config import SETTINGS_FILE
from framelane_server.loaders.model_directory import load_model_directory
from framelane_server.loaders.network import (
    PlanSignatureReader,
    create_unbatched_model,
    find_network,
    read_network,
    reject_plan,
)
from framelane_server.loaders.sources import (
    HUB_SCHEME,
    NETWORK_SUFFIXES,
    ModelSource,
    split_hub_location,
)
from framelane_server.loaders.triton import load_triton_model, reject_unsupported_backends
from framelane_server.loaders.triton_config import TRITON_CONFIG_FILE
from framelane_server.loaders.ultralytics import is_ultralytics_export, load_ultralytics_export
from framelane_server.model import Model

_SUPPORTED_SOURCES = (
    "a model is an .onnx, .plan or .engine file, a directory with model.toml or config.pbtxt, "
    "hf://owner/name[@revision], or a local copy of one (see docs/reference/models.md)"
)


def load_model(
    source: ModelSource,
    cache_dir: Path | None = None,
    read_plan_signature: PlanSignatureReader = lambda _: reject_plan(),
) -> Model:
    """Loads a model, or raises a one-line `ModelError` that starts with its location.

    ONNX exports are cached under `cache_dir`, which defaults to the server's.
    """
    try:
        model = _run_loader(source, cache_dir or get_default_cache_dir(), read_plan_signature)
    except (ModelError, OSError) as error:
        raise ModelError(f"{source.location}: {' '.join(str(error).split())}") from error
    info = replace(model.info, version=source.version, generation=source.generation)
    return replace(model, info=info)


def _run_loader(source: ModelSource, cache_dir: Path, read_signature: PlanSignatureReader) -> Model:
    name, path, root = source.name, source.network_path, Path(source.location)
    if source.location.startswith(HUB_SCHEME):
        from framelane_server.loaders.huggingface.hub import HubCheckpointStore  # Slow to import.

        store = HubCheckpointStore(*split_hub_location(source.location))
        return load_checkpoint(name, store, cache_dir)
    if not path.is_dir():
        if path.suffix.lower() in NETWORK_SUFFIXES:
            network = read_network(path, read_signature)
            is_export = is_ultralytics_export(network)
            return (load_ultralytics_export if is_export else create_unbatched_model)(name, network)
        reason = "not a directory" if path.exists() else "no such directory"
        raise ModelError(f"{reason}; {_SUPPORTED_SOURCES}")
    for config_path in (path / SETTINGS_FILE, root / SETTINGS_FILE):
        if config_path.exists():
            return load_model_directory(name, config_path, path, read_signature)
    if (root / TRITON_CONFIG_FILE).exists():
        return load_triton_model(name, root / TRITON_CONFIG_FILE, path, read_signature)
    if (path / CONFIG_FILE).exists():
        return load_checkpoint(name, LocalCheckpointStore(path), cache_dir)
    if network_path := find_network(path):
        return create_unbatched_model(name, read_network(network_path, read_signature))
    reject_unsupported_backends(path)
    raise ModelError(f"contains neither model.toml nor config.json; {_SUPPORTED_SOURCES}")
