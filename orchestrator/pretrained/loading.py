"""Has `transformers` read a model's files, without running their code unless the user trusts it."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.errors import BadInput, OrchestratorError
from orchestrator.pretrained.download import VOCABULARIES, WEIGHT_INDEX
from orchestrator.pretrained.files import Files, unpacked
from orchestrator.pretrained.source import CONFIG, require_extra, weight_files
from orchestrator.usercode.trust import require_trusted_model

# These would make transformers fetch a kernel, or read weights from a file of any format.
_UNSAFE_KEYS = ("attn_implementation", "experts_implementation", "transformers_weights")


@contextmanager
def reading(subject: str) -> Iterator[Any]:
    """Gives `transformers`, with its reports off and its errors as one line about `subject`."""
    require_extra()
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    import transformers
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (OrchestratorError, MemoryError):
        raise
    except Exception as error:  # A damaged file raises anything, from Python or from Rust.
        reason = str(error).strip().partition("\n")[0][:300]
        raise BadInput(f"{subject} ({type(error).__name__}: {reason})") from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_config(folder: Path, name: str, new_run: bool = False) -> tuple[Any, bool]:
    """The model's config, and whether its architecture is code that came with it."""
    with reading(f"model.hub: the {CONFIG} of {name} cannot be used") as transformers:
        written = json.loads((folder / CONFIG).read_bytes(), object_hook=_without_unsafe_keys)
        if written.get("quantization_config"):
            raise BadInput(f"model.hub: {name} is quantised. Choose its unquantised original.")
        kind = written.get("model_type")
        if kind in transformers.CONFIG_MAPPING:
            written.pop("auto_map", None)
            return transformers.CONFIG_MAPPING[kind].from_dict(written), False
        if "auto_map" not in written:
            raise BadInput(
                f"model.hub: transformers {transformers.__version__} does not know the type of "
                f"{name}, which is {kind!r}. Choose another model."
            )
        if "--" in str(written["auto_map"]):
            raise BadInput(
                f"model.hub: {name} takes its code from another repository, so that code cannot "
                "be pinned. Copy the model and its code into one folder, and correct its auto_map."
            )
        paths = [folder / CONFIG, *sorted(folder.glob("*.py"))]
        code = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
        require_trusted_model(f"model.hub: {name}", code, new_run)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True), True


def _without_unsafe_keys(mapping: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in mapping.items() if not k.lstrip("_").startswith(_UNSAFE_KEYS)}


def require_only_safetensors(folder: Path, name: str) -> None:
    """An index may name any file as a shard, and transformers would go by that file's ending."""
    if (folder / WEIGHT_INDEX).exists():
        shards = set(json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values())
        if others := shards - {path.name for path in weight_files(folder)}:
            raise BadInput(
                f"model.hub: the index of {name} names {min(others)}, which is missing or is "
                "not one of its safetensors files."
            )


def load_tokenizer(files: Files) -> Any:
    """It is shared, so callers must not change it."""
    return _tokenizer(tuple(files.items()))


@lru_cache(maxsize=1)
def _tokenizer(files: tuple[tuple[str, str], ...]) -> Any:
    with unpacked(dict(files)) as folder:
        # Without them transformers makes a tokenizer that knows no word.
        if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", *VOCABULARIES)):
            raise BadInput("model.hub: this model has no tokenizer, so it cannot read text.")
        with reading("model.hub: the model's tokenizer cannot be loaded") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.padding_side, tokenizer.truncation_side = "right", "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def load_image_processor(files: Files) -> Any:
    if "preprocessor_config.json" not in files:
        raise BadInput(
            "model.hub: this model has no preprocessor_config.json, so it cannot read images."
        )
    subject = "model.hub: the model's image processor cannot be loaded"
    with unpacked(files) as folder, reading(subject) as transformers:
        # The same pixels on every machine, whether or not it has torchvision.
        return transformers.AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=False, backend="pil"
        )
