"""What the name of a file says about it."""

from __future__ import annotations

import os
import re

_LOG = r"(?i).*\.(log|out|err|[ct]sv|jsonl|lock|tfevents\..*)|(.*[\W_])?logs?\.txt"
_RECORD = (
    rf"{_LOG}|.*\.(png|jpe?g|gif|svg|pdf|html|md|pyc?|pyc\.\d+|ya?ml)"
    r"|(.*[\W_])?(logs?|metrics?|history|results?|scores?|preds?|predictions?|summary)\.\w+"
)
_SAYS_MODEL = r"(?i)(?!.*(tokeni[sz]er|vocab)).*(model|checkpoint|ckpt|weights|best\.|last\.).*"
_MAY_HOLD_MODEL = (
    r"(?i).*\.(pth?|pth\.tar|safetensors|keras|onnx|msgpack|h5|hdf5|pkl|pickle|joblib|npz|bin|rds)"
)


def is_log(path: str) -> bool:
    """One that may stay open for as long as the script runs."""
    return bool(re.fullmatch(_LOG, os.path.basename(path)))


def is_record(path: str) -> bool:
    """A log, a table of results or a picture, which is no part of a save."""
    return bool(re.fullmatch(_RECORD, os.path.basename(path)))


def says_model(path: str) -> bool:
    return not is_record(path) and bool(re.fullmatch(_SAYS_MODEL, os.path.basename(path)))


def may_be_model(path: str) -> bool:
    """It may also be data that was prepared for training."""
    return says_model(path) or (not is_record(path) and bool(re.fullmatch(_MAY_HOLD_MODEL, path)))
