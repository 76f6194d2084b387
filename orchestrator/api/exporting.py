"""`export`: a stored model, after any surgery, as a checkpoint or a file for use elsewhere."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.api.destinations import free_destination, write_output
from orchestrator.config.model import section_class
from orchestrator.errors import BadInput
from orchestrator.importers.class_lists import read_class_list, read_class_mapping
from orchestrator.nets.network import ModelConfig, Network
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.lookup import run_of
from orchestrator.surgery import programs, specs
from orchestrator.surgery.agreement import TOLERANCE, outputs_of, require_agreement
from orchestrator.surgery.batch_norm import Rewrite, fold_batch_norms, freeze_batch_norms
from orchestrator.surgery.classes import ClassMap
from orchestrator.surgery.examples import example_input
from orchestrator.tasks.classification import scorer
from orchestrator.trainables.builtin.build import data_info, load_network
from orchestrator.usercode.bundle import Code
from orchestrator.usercode.importing import in_code_directory
from orchestrator.usercode.trust import vouch_for

_PROGRAMS = {"onnx": programs.to_onnx, "pt2": programs.to_pt2}
# A file is traced at one batch size and checked at others.
_EXAMPLES, _CHECKED_SIZES = 8, (1, 5)
_DESCRIPTION_VERSION = 1


@dataclass(frozen=True)
class Transformation:
    operation: str
    # The largest change in any output.
    difference: float
    # Batch norms, by their paths in the source's spec. Those that stayed have their reason.
    changed: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Exported:
    output: Path
    format: str
    steps: list[Transformation]


def export_model(
    checkpoint: Checkpoint,
    output: Path,
    format: str = "checkpoint",
    *,
    fold_bn: bool = False,
    freeze_bn: bool = False,
    classes: Path | None = None,
    class_map: Path | None = None,
    tolerance: float = TOLERANCE,
) -> Exported:
    """Writes nothing unless every step keeps the outputs within `tolerance`."""
    output = free_destination(output, folder=format not in _PROGRAMS)
    protected = checkpoint.path.parent if run_of(checkpoint) else checkpoint.path
    if output.is_relative_to(str(protected.resolve())):
        raise BadInput(f"--output: {output} lies in the source, {protected}. Write it elsewhere.")
    if class_map and not classes:
        raise BadInput("--class-map: name the list of new classes too, with --classes FILE.")

    flags = {"--classes": classes, "--fold-bn": fold_bn, "--freeze-bn": freeze_bn}
    surgery = [flag for flag, given in flags.items() if given]
    section = section_class(checkpoint.manifest.config.get("model"))
    shared = replace(checkpoint, manifest=checkpoint.manifest.for_others())
    if (moved := section.export(shared, output, format, surgery, tolerance)) is not None:
        return Exported(output, format, [Transformation(*step) for step in moved.items()])

    job = _Job(checkpoint, tolerance)
    if classes:
        job.remap(read_class_list(classes), read_class_mapping(class_map) if class_map else {})
    skip = specs.opaque_modules(job.spec) if format == "checkpoint" else []
    if fold_bn:
        job.rewrite("fold", fold_batch_norms, skip)
    if freeze_bn:
        job.rewrite("freeze", freeze_batch_norms, skip)
    if format == "checkpoint":
        job.write_checkpoint(output)
    else:
        job.write_program(output, format)
    return Exported(output, format, job.steps)


class _Job:
    """The model on its way out. Surgery changes the module; the spec follows when it is saved."""

    def __init__(self, checkpoint: Checkpoint, tolerance: float) -> None:
        self._network, self._info = load_network(checkpoint), data_info(checkpoint)
        self._manifest, self._tolerance = checkpoint.manifest, tolerance
        self.steps: list[Transformation] = []

    @cached_property
    def spec(self) -> Any:
        return specs.spec_of(self._manifest.config["model"])

    def remap(self, classes: list[str], renames: dict[str, str]) -> None:
        known = self._info.classes
        if known is None or self._network.output_shape != (len(known),):
            raise BadInput(
                "--classes: this model gives no scores for named classes. An imported model gets "
                "its names from `import --classes FILE`."
            )
        mapping, source = ClassMap(known, classes, renames), self._network.module
        inputs = (example_input(self._network, _EXAMPLES),)
        model = specs.Part(self.spec, source.state_dict())
        model = specs.with_classes_regrouped(model, mapping.groups, len(known))
        self.spec, self._network = model.spec, self._built(model)
        self._info = self._info.model_copy(update={"classes": classes})
        self._manifest = self._manifest.model_copy(update={"metrics": {}})
        before, after = (outputs_of(scorer(m), inputs) for m in (source, self._network.module))
        difference = require_agreement(mapping.scores(before), after, "Remapping", self._tolerance)
        self.steps.append(Transformation("remap", difference))

    def rewrite(self, operation: str, function: Callable[..., Rewrite], skip: list[str]) -> None:
        example = example_input(self._network, _EXAMPLES)
        done = function(self._network.module, example, tolerance=self._tolerance, skip=skip)
        self._network = replace(self._network, module=done.module)
        changed = [specs.override_path(self.spec, name) for name in done.changed]
        kept = {specs.override_path(self.spec, name): why for name, why in done.kept.items()}
        self.steps.append(Transformation(operation, done.difference, changed, kept))

    def write_checkpoint(self, output: Path) -> None:
        model = specs.Part(self.spec, self._network.module.state_dict())
        if any(step.changed for step in self.steps):
            model = specs.respecified(self.spec, self._network.module)
            self._check("checkpoint", self._built(model).module)
        config = {**self._manifest.config, "model": specs.model_of(model.spec)}
        manifest = self._manifest.model_copy(
            update={"config": config, "data": self._info.to_tree()}
        ).for_others()
        Checkpoint.save(output, manifest, model.weights)
        if manifest.code:
            # It was trusted where it came from, or the model would not have loaded.
            vouch_for(output, Code.parse(manifest.code))

    def write_program(self, output: Path, format: str) -> None:
        description = json.dumps({"format_version": _DESCRIPTION_VERSION, **self._info.to_tree()})
        example = example_input(self._network, _EXAMPLES)
        content, run = _PROGRAMS[format](self._network.module, example, description)
        self._check(format, run)
        write_output(output, content)

    def _built(self, model: specs.Part) -> Network:
        spec = ModelConfig.parse(specs.model_of(model.spec), "model")
        with in_code_directory():
            network = spec.build(self._info.shape, self._manifest.auto_size)
        network.module.eval().load_state_dict(model.weights)
        return network

    def _check(self, format: str, run: Callable[[Any], Any]) -> None:
        batches = [example_input(self._network, count) for count in _CHECKED_SIZES]
        expected = [outputs_of(self._network.module, (batch,)) for batch in batches]
        found = [run(batch) for batch in batches]
        difference = require_agreement(expected, found, f"Export as {format}", self._tolerance)
        self.steps.append(Transformation(format, difference))
