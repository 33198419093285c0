"""Reads a zero-shot checkpoint's tokenizer, in the form of the `tokenizers` library."""

from __future__ import annotations

import re
import string

from framelane_server.common.errors import ModelError
from framelane_server.loaders.huggingface.store import CheckpointStore, MissingFileError, read_json
from framelane_server.loaders.model_config import read_text

_TOKENIZER_FILE = "tokenizer.json"


def read_tokenizer(store: CheckpointStore, architecture: str) -> str:
    """Returns its JSON, with the settings that Transformers takes from tokenizer_config.json."""
    import tokenizers
    from tokenizers import normalizers

    try:
        text = read_text(store.fetch_file(_TOKENIZER_FILE))
    except MissingFileError as error:
        hint = "a fine-tuned model can use a copy of its base model's"
        raise MissingFileError(f"{error}: {hint}") from error
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower type.
        raise ModelError(f"{_TOKENIZER_FILE} is invalid: {error}") from error
    config = read_json(store, "tokenizer_config.json")
    if architecture == "SiglipModel" and config.get("model_input_names") != ["input_ids"]:
        reason = 'must be ["input_ids"]: SigLIP\'s text tower is served without an attention mask'
        raise config.create_error("model_input_names", reason)
    if isinstance(config.get("pad_token"), dict):  # Older files describe each token in a table.
        pad_token = config.read_table("pad_token").read_value("content", str)
    else:
        pad_token = config.read_value("pad_token", str)
    if (pad_id := tokenizer.token_to_id(pad_token)) is None:
        raise config.create_value_error("pad_token", f"a token of {_TOKENIZER_FILE}")
    tokenizer.enable_padding(pad_id=pad_id, pad_token=pad_token)

    steps: list[normalizers.Normalizer] = []
    if config.read_value("do_lower_case", bool, False):
        steps.append(normalizers.Lowercase())
    if config.get("tokenizer_class") == "SiglipTokenizer":
        # This class removes all punctuation, but the published tokenizer.json keeps "/<>".
        punctuation = tokenizers.Regex(f"[{re.escape(string.punctuation)}]")
        steps.append(normalizers.Replace(punctuation, ""))
    if steps:
        tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    return str(tokenizer.to_str())
