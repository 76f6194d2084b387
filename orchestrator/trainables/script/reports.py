"""From a command's lines and messages to its reports."""

import difflib
import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from orchestrator.errors import OrchestratorError, suggest
from orchestrator.run.output import plain
from orchestrator.run.recorder import Metrics
from orchestrator.store.runs import BOOKKEEPING
from orchestrator.trainables.script.config import REPORTED_STEP, ScriptConfig
from orchestrator.trainables.script.metric_buffer import MetricBuffer

_MAX_LINE_BYTES = 1 << 14
# `(\S+)` takes the punctuation after a number with it, and `([\d.]+)` stops before its exponent.
_PUNCTUATION = ".,;:|%)]}'\""
_EXPONENT = re.compile(r"[eE][-+]?\d+")
# Without another objective, the first of these that a script reports is minimised.
_VALIDATION_LOSSES = (
    *("val_loss", "eval_loss", "valid_loss", "validation_loss"),
    *("val/loss", "valid/loss", "eval/loss", "validation/loss", "loss/val", "val_loss_epoch"),
)


class Reports:
    """The thread that reads the command feeds it, and the worker takes from `waiting`."""

    def __init__(self, config: ScriptConfig) -> None:
        self._objective = config.objective.metric
        self._patterns = {name: re.compile(text) for name, text in config.trial.metrics.items()}
        self.buffer = MetricBuffer(self._objective, set(self._patterns))
        self.waiting = self.buffer.waiting
        self.remarks: deque[str] = deque()
        # The config that a Hydra application has composed.
        self.composed: Any = None
        # Of a framework's evaluations outside its training.
        self._evaluated: Metrics = {}
        self._line, self._message = b"", b""
        self._not_numbers: dict[str, str] = {}
        self._step_without_objective: float | None = None

    def read_output(self, data: bytes) -> None:
        """A progress bar ends lines with a carriage return. Of an endless line, the end counts."""
        if not self._patterns:
            return
        data = self._line + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._line = data[end:][-_MAX_LINE_BYTES:]
        for line in re.findall("[^\r\n]+", plain(data[:end].decode(errors="replace"))):
            if values := self._values_in(line[-_MAX_LINE_BYTES:]):
                self._gather(values)

    def read_messages(self, data: bytes) -> None:
        """Lines of JSON from `script.channel`."""
        *lines, self._message = (self._message + data).split(b"\n")
        for message in map(json.loads, lines):
            # Where a script both prints and reports a metric, the pattern decides.
            values = {
                f"{name}_" if name in BOOKKEEPING else name: value
                for name, value in message.get("metrics", {}).items()
                if name not in self._patterns
            }
            if message["kind"] == "config":
                self.composed = message["config"]
            elif message["kind"] == "training":
                self._evaluated.clear()
            elif message["kind"] == "evaluation":
                # The first counts: a later one under the same names may be of the test data.
                self._evaluated = self._completed(values) | self._evaluated
            elif not self._gather(values) and message["kind"] == "validation":
                self._refuse_second_validation(values[REPORTED_STEP])

    def finish(self) -> None:
        """After the command's end. An evaluation is its one report, if it made no other."""
        self.read_output(b"\n")
        if not self.buffer.count and self._objective in self._evaluated:
            self._gather(self._evaluated)
        self.buffer.release()

    def warnings(self) -> Iterator[str]:
        """After `finish`."""
        for name in self.buffer.recorded_late:
            yield (
                f"WARNING: {name} comes long after {self._wanted}, so each of its values was "
                f"recorded one report late. Give it before {self._wanted}, or with the same step."
            )

    def final(self, reported: Metrics) -> Metrics:
        """What came after the last report. Nothing takes the place of a `reported` value."""
        later = self._evaluated | self.buffer.after_the_last
        return {name: v for name, v in later.items() if name not in (*reported, REPORTED_STEP)}

    def why_none(self, lines: list[str]) -> str:
        """For a command that has ended well, but without a report."""
        name = self._objective
        if name in self._not_numbers:
            return f"--metric {name} matched '{self._not_numbers[name]}', which is no number."
        if pattern := self._patterns.get(name):
            near = "".join(f"\n  {line}" for line in _nearest(pattern.pattern, lines))
            return f"No line of the command's output matched --metric {name}={pattern.pattern}" + (
                f"\nThe nearest lines:{near}" if near else ""
            )
        if names := (self.buffer.values | self._evaluated).keys() - {REPORTED_STEP}:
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

    def _values_in(self, line: str) -> Metrics:
        values = {}
        for name, pattern in self._patterns.items():
            if (match := pattern.search(line)) and (text := match[1]):
                if exponent := _EXPONENT.match(line, match.end(1)):
                    text += exponent[0]
                try:
                    values[name] = float(text.strip().rstrip(_PUNCTUATION))
                except ValueError:
                    if name not in self._not_numbers:
                        self._not_numbers[name] = text = ascii(text[:80])[1:-1]
                        self.remarks.append(f"--metric {name}: '{text}' is no number. Left out.")
        return values

    def _completed(self, values: Metrics) -> Metrics:
        if self._objective != "neg_loss" or "neg_loss" in values:
            return values
        loss = next((values[name] for name in _VALIDATION_LOSSES if name in values), None)
        return values if loss is None else {**values, "neg_loss": -loss}

    def _gather(self, values: Metrics) -> bool:
        return self.buffer.add(self._completed(values))

    def _refuse_second_validation(self, step: float) -> None:
        """One validation may come in parts, but a whole one without the objective is enough."""
        if not self.buffer.count and self._step_without_objective not in (None, step):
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
