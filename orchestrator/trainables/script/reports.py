"""From a script's output and messages to its reports. Nothing here knows the time."""

import difflib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from orchestrator.errors import OrchestratorError, suggest
from orchestrator.run.recorder import Metrics
from orchestrator.store.runs import BOOKKEEPING
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.grouping import Grouping
from orchestrator.trainables.script.terminal import Terminal
from orchestrator.trainables.script.whole_numbers import is_ambiguous, number_in
from orchestrator.trees import Tree

# Without another objective, the first of these that a script reports is minimised.
_VALIDATION_LOSSES = (
    *("val_loss", "eval_loss", "valid_loss", "validation_loss"),
    *("val/loss", "valid/loss", "eval/loss", "validation/loss", "loss/val", "val_loss_epoch"),
)


def names_of(objective: str) -> list[str]:
    """A value under any of these names makes a report."""
    return [objective, *(_VALIDATION_LOSSES if objective == "neg_loss" else ())]


class Reports:
    """Of one start of a script. After an `error` it reads no further."""

    def __init__(self, config: ScriptConfig) -> None:
        self._objective = config.objective.metric
        self._patterns = {name: re.compile(text) for name, text in config.trial.metrics.items()}
        self._terminal = Terminal()
        self.grouping = Grouping(
            self._objective, config.objective.keys_by_metric, config.trial.repeated_steps
        )
        self.error: OrchestratorError | None = None
        self.remarks: deque[str] = deque()
        # The last message of each kind.
        self.heard: dict[str, Tree] = {}
        # How many reports there were when it last began a save, and when it last wrote each model.
        self.saved_after = -1
        self.written: dict[str, int] = {}
        # The stored config files that it has opened, until somebody takes them from here.
        self.configs_read: set[str] = set()
        # Of a framework's evaluations outside its training.
        self._evaluated: Metrics = {}
        self._not_numbers: dict[str, str] = {}
        self._step_without_objective: float | None = None

    @property
    def count(self) -> int:
        return len(self.grouping.reports)

    def read(self, piece: bytes | Tree) -> None:
        """Output, or a message from `script.channel`."""
        if isinstance(piece, dict):
            self.heard[piece["kind"]] = piece
        if self.error is None:
            with self._keeping_error():
                if isinstance(piece, dict):
                    self._read_message(piece)
                elif self._patterns:
                    self._read_lines(self._terminal.feed(piece))

    def close(self, has_finished: bool) -> None:
        """After the command's end. An evaluation is its one report, if it made no other."""
        if self.error is None:
            with self._keeping_error():
                self._read_lines(self._terminal.close(has_finished))
                if has_finished and not self.count and self._objective in self._evaluated:
                    self.grouping.add(self._evaluated)
        self.grouping.close(has_finished)

    def final(self, reported: Metrics) -> Metrics:
        """What came after the last report. Nothing takes the place of a `reported` value."""
        later = self._evaluated | self.grouping.left_over
        return {name: v for name, v in later.items() if name not in (*reported, REPORTED_STEP)}

    def why_none(self, lines: list[str]) -> str:
        """For a script that has ended well, but without a report."""
        name = self._objective
        if name in self._not_numbers:
            return f"--metric {name} matched '{self._not_numbers[name]}', which is no number."
        if pattern := self._patterns.get(name):
            near = "".join(f"\n  {line}" for line in _nearest(pattern.pattern, lines))
            return f"No line of the command's output matched --metric {name}={pattern.pattern}" + (
                f"\nThe nearest lines:{near}" if near else ""
            )
        if names := self.final({}).keys():
            return (
                f"objective.metric: the command reported no {self._wanted}, which trials are "
                f"ranked by. Set objective.metric. {suggest(name, names)}"
            )
        return (
            "The command reported nothing. Say where its result is printed, as in --metric "
            r"'val_loss=valid loss +(\S+)', or have it call orchestrator.report(val_loss=...)."
        )

    @property
    def _wanted(self) -> str:
        return "val_loss" if self._objective == "neg_loss" else self._objective

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except OrchestratorError as error:
            self.error = error

    def _read_lines(self, lines: Iterable[tuple[int, str]]) -> None:
        for row, line in lines:
            if values := self._values_in(line):
                self.grouping.add(self._completed(values), row)

    def _read_message(self, message: Tree) -> None:
        # Where a script both prints and reports a metric, the pattern decides.
        given = message.get("metrics", {}).items()
        values = {f"{k}_" if k in BOOKKEEPING else k: float(v) for k, v in given}
        values = self._completed({k: v for k, v in values.items() if k not in self._patterns})
        if (kind := message["kind"]) == "ranks":
            self.grouping.has_ranks = True
        elif kind == "saving":
            self.saved_after = self.count
        elif kind == "wrote":
            self.written[message["path"]] = self.count
        elif kind == "read":
            self.configs_read.add(message["path"])
        elif kind == "training":
            self._evaluated.clear()
        elif kind == "evaluation":
            # The first counts: a later one under the same names may be of the test data.
            self._evaluated = values | self._evaluated
        elif kind == "summary":
            self._evaluated |= values
            # W&B ranks by its summary, which a script may set to its best value.
            if self.count and self._objective in values:
                self.grouping.overrule(values[self._objective])
        elif values:
            self.grouping.add(values)
            if kind == "validation" and not self.count:
                self._refuse_second_validation(message["metrics"][REPORTED_STEP])

    def _values_in(self, line: str) -> Metrics:
        values = {}
        for name, pattern in self._patterns.items():
            # Before any report, `inf` is what a best loss starts from.
            if (number := number_in(line, pattern, may_diverge=self.count > 0)) is None:
                continue
            if isinstance(number, float):
                values[name] = number
            elif name == self._objective and is_ambiguous(number):
                raise OrchestratorError(
                    f"--metric {name} matched '{number[:80]}', which cannot be read for sure. "
                    "Have the script print it in full, with a decimal point."
                )
            elif name not in self._not_numbers:
                self._not_numbers[name] = text = ascii(number[:80])[1:-1]
                self.remarks.append(f"--metric {name}: '{text}' is no number. Left out.")
        return values

    def _completed(self, values: Metrics) -> Metrics:
        if self._objective != "neg_loss" or "neg_loss" in values:
            return values
        loss = next((values[name] for name in _VALIDATION_LOSSES if name in values), None)
        return values if loss is None else {**values, "neg_loss": -loss}

    def _refuse_second_validation(self, step: float) -> None:
        """One validation may come in parts, but a whole one without the objective is enough."""
        if self._step_without_objective not in (None, step):
            raise OrchestratorError(self.why_none([]))
        self._step_without_objective = step


def _nearest(pattern: str, lines: list[str]) -> Iterator[str]:
    """Up to three lines with a number, whose other words are most like the pattern's."""

    def words(text: str) -> str:
        return " ".join(re.findall(r"[^\W\d_]+", text.lower()))

    wanted = words(re.sub(r"\\.|\[.*?\]|\(\?\w*:?", " ", pattern))
    shapes = {words(line): line for line in lines if re.search(r"\d", line)}
    matcher, likeness = difflib.SequenceMatcher(b=wanted, autojunk=False), {}
    for shape in list(shapes)[-2000:]:
        matcher.set_seq1(shape)
        shared = sum(block.size for block in matcher.get_matching_blocks() if block.size > 2)
        if shared * 3 > len(wanted):
            likeness[shape] = (shared, -len(shape))
    return (shapes[shape] for shape in sorted(likeness, key=likeness.__getitem__)[::-1][:3])
