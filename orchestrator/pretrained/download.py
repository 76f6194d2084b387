"""Gets a model's files from the Hugging Face hub, unless they are in its cache already."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.errors import BadInput

WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
WEIGHT_INDEX = "model.safetensors.index.json"
# What a tokenizer is made from where there is no tokenizer.json.
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "*.model")
SMALL_FILES = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "*.py",
)


def fetch(name: str, revision: str | None, download: bool) -> Path:
    """The folder of the model's snapshot. The network is used only if that is not whole."""
    from huggingface_hub import constants, errors, get_cached_repo_tree, snapshot_download

    # The client reads the variable only as it is imported, which may have been long ago.
    if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1":
        constants.HF_HUB_DISABLE_TELEMETRY = True
    wanted = [*WEIGHTS, WEIGHT_INDEX, *SMALL_FILES, *VOCABULARIES]
    snapshot = partial(
        snapshot_download, name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
    )
    try:
        # Another program may have wanted only some files, which only the cached listing can show.
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
            get_cached_repo_tree(name, revision=revision)
            return Path(snapshot(local_files_only=True))
        folder = snapshot(local_files_only=not download)
    except Exception as error:  # The client also passes on the errors of its HTTP library.
        if not download:
            raise BadInput(
                f"model.hub: {name} is not on this machine, and data.download=false forbids "
                "fetching it. Allow that, or give the folder of a copy."
            ) from None
        raise BadInput(_explained(error, name, revision)) from None
    return Path(folder)


def _explained(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ or error
    if isinstance(cause, errors.GatedRepoError) or isinstance(error, errors.GatedRepoError):
        return (
            f"model.hub: {name} is gated. Accept its terms on its page on the hub, then set "
            "HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"model.revision: {name} has no branch, tag or commit '{revision}'."
    refusal = next((e for e in (error, cause) if isinstance(e, errors.HfHubHTTPError)), None)
    status = refusal.response.status_code if refusal else None
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            f"model.hub: '{name}' is neither a folder nor a model that the hub gives you. Check "
            "the name, which looks like OWNER/MODEL. For a private model, set HF_TOKEN."
        )
    reason = str(cause).strip().partition("\n")[0][:200]
    return (
        f"model.hub: {name} is not on this machine, and could not be downloaded ({reason}). "
        "Check the network and HF_HUB_OFFLINE, or give the folder of a copy."
    )
