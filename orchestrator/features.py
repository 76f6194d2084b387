"""The one place that names the features which have a folder of their own.

Nothing is imported until a registry is first asked, or a config has the key.
"""

_DATA = ("orchestrator.tables.data", "orchestrator.clicks.data", "orchestrator.pretrained.data")

# The modules that add to each registry, by the registry's noun.
REGISTRATIONS = {
    "dataset": _DATA,
    "preprocessing": _DATA,
    "layer": ("orchestrator.tables.layers", "orchestrator.clicks.layers"),
    "task": ("orchestrator.pretrained.task", "orchestrator.clicks.task"),
    "engine": ("orchestrator.clicks.engine",),
}

# A `model` section with one of these keys names a ready-made model, and is of that class.
# `export --format KEY` writes such a model back in the form that it came in.
READY_MADE_MODELS = {"hub": "orchestrator.pretrained.section:HubSection"}
