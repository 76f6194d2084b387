"""Python imports this at its start, since a script has this folder on its PYTHONPATH.

It waits for the script to import a library that `hooks/` knows, and then has that prepare it.
"""

import importlib
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# The folder above, which the script's Python may not have installed, or in another version.
_PACKAGE = "_orchestrator_script"
# For each module, the function in `hooks/` that is called with it.
_HOOKS = {
    "lightning.pytorch": "lightning.prepare",
    "pytorch_lightning": "lightning.prepare",
    "transformers.trainer": "transformers.prepare",
    "hydra._internal.hydra": "hydra.prepare",
    "mlflow": "mlflow.prepare",
    "mlflow.store.tracking.file_store": "mlflow.prepare_store",
    "torch.serialization": "torch.prepare",
    "torch.utils.tensorboard.writer": "wandb.prepare_tensorboard",
    "tensorboardX.writer": "wandb.prepare_tensorboard",
    "wandb": "wandb.prepare",
}


def _load(name: str) -> "Any":
    if _PACKAGE not in sys.modules:
        path = os.path.join(os.path.dirname(_HERE), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, path)
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


class _AfterImport:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _HOOKS:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        # Only a loader that serves this one file may be changed.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                file, function = _HOOKS[name].split(".")
                getattr(_load(f"hooks.{file}"), function)(module)

            spec.loader.exec_module = exec_module
        return spec


def _import_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    else:
        sys.modules["sitecustomize"] = this


if "ORCHESTRATOR_TRIAL" in os.environ and sys.version_info[:2] >= (3, 8):
    sys.meta_path.insert(0, _AfterImport())
    _load("start").prepare()
if __name__ == "sitecustomize":
    _import_the_hidden_one()
