"""In a config with a `params` section, any key that is not the product's names a parameter."""

from typing import Any

from orchestrator.trees import ABSENT, Tree, assign, escaped, lookup

# Every key that begins otherwise is a parameter.
OWN_SECTIONS = (
    *("sweep", "objective", "resources", "cluster", "launcher", "tracking", "trial"),
    *("command", "output_dir", "name", "tags", "seed"),
)


def parameter_name(key: str) -> str | None:
    if key.startswith("params."):
        return key.removeprefix("params.")
    return None if key.split(".")[0] in OWN_SECTIONS else key


def parameter_key(name: str) -> str:
    """The shortest key that reaches a parameter."""
    return name if parameter_name(name) == name else f"params.{name}"


def set_value(tree: Tree, key: str, value: Any) -> None:
    """Parameters are flat, and stay text."""
    if isinstance(tree.get("params"), dict) and (name := parameter_name(key)):
        tree["params"][name] = escaped(value)
    else:
        assign(tree, key, value)


def value_at(tree: Tree, key: str) -> Any:
    if isinstance(tree.get("params"), dict) and (name := parameter_name(key)):
        return tree["params"].get(name, ABSENT)
    return lookup(tree, key)
