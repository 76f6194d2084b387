"""Which of a script's values belong to which report. Only their steps and their order decide."""

import statistics
from collections import Counter
from collections.abc import Iterable

from orchestrator.errors import OrchestratorError
from orchestrator.run.recorder import Metrics
from orchestrator.trainables.script.config import REPORTED_STEP

MAX_REPORTS = 100_000
_MAX_NAMES = 1000


class Grouping:
    """Each value of the objective is a report, unless its step has one already.

    Another value joins the report of its step. Without one it joins the last report, unless its
    name has come before the objective or is in that report already. It then waits for the next.
    """

    def __init__(self, objective: str, ranked_by: Iterable[str], repeated_steps: str) -> None:
        self._objective, self._repeated_steps = objective, repeated_steps
        self.reports: list[Metrics] = []
        # How many of them are complete, as far as can be known, and those that changed afterwards.
        self.ready = 0
        self.revised: set[int] = set()
        # Several processes print the objective, so each of its values needs a step.
        self.has_ranks = False
        self._awaited, self._trailed = set(ranked_by) - {objective}, set[str]()
        self._leading, self._names = set[str](), set[str]()
        self._times_trailed = Counter[str]()
        # The step that was named since the last report.
        self._step: float | None = None
        self._by_step: dict[float, int] = {}
        self._by_row: dict[int, int] = {}
        self._waiting: dict[float | None, Metrics] = {}
        # New names after the last report. They are final metrics, unless another report follows.
        self._late: Metrics = {}
        self._repeats: dict[tuple[int, str], list[float]] = {}

    def add(self, values: Metrics, row: int | None = None) -> None:
        """`row` is the terminal's, whose redraws are one report."""
        values = dict(values)
        self._step = values.pop(REPORTED_STEP, self._step)
        if self._objective not in values:
            self._place(values)
        elif row in self._by_row and self._step in (None, self._step_of(self._by_row[row])):
            self._update(self._by_row[row], values)
            self._step = None
        else:
            index = self._report(values)
            if row is not None:
                self._by_row[row] = index
        if len(self._names) + len(self._late) > _MAX_NAMES:
            raise OrchestratorError(f"The command reported more than {_MAX_NAMES:,} metrics.")
        if self.reports and self._last_is_complete():
            self.ready = len(self.reports)

    def overrule(self, value: float) -> None:
        """Replaces the last report's objective, whose first value stays as NAME.last."""
        report, logged = self.reports[-1], f"{self._objective}.last"
        if repr(value) != repr(report[self._objective]):
            values = {self._objective: value, logged: report.get(logged, report[self._objective])}
            self._update(len(self.reports) - 1, values, averages=False)

    def close(self, has_finished: bool) -> None:
        self.ready = count = len(self.reports)
        if not has_finished:
            self._join_late()
            return
        for name, times in self._times_trailed.items():
            # It comes only between reports, as training does after a validation at the start.
            if times == count - 1 and name not in self.reports[-1] and name not in self.left_over:
                earlier = [report.pop(name) for report in self.reports[:-1]]
                for report, value in zip(self.reports[1:], earlier, strict=True):
                    report[name] = value
                self.revised |= {*range(count)}

    @property
    def left_over(self) -> Metrics:
        """What belongs to no report so far."""
        waiting = {k: v for values in self._waiting.values() for k, v in values.items()}
        return self._late | waiting

    def _step_of(self, index: int) -> float | None:
        return self.reports[index].get(REPORTED_STEP)

    def _last_is_complete(self) -> bool:
        step = self._step_of(-1)
        if self._waiting or self._step not in (None, step):
            return True
        may_repeat = step is not None and self._repeated_steps != "fail"
        return not may_repeat and self._awaited <= self.reports[-1].keys()

    def _place(self, values: Metrics) -> None:
        last, step = len(self.reports) - 1, self._step
        if not values:
            return
        if step in self._by_step and self._by_step[step] != last:
            self._update(self._by_step[step], values)
            return
        if step is None and self.reports and not self._waiting:
            taken = (self._leading, self.reports[last], self._late)
            follows = not any(name in names for name in values for names in taken)
            self._times_trailed.update(values.keys() if follows else ())
        else:
            follows = step in self._by_step
        if not follows:
            self._leading |= values.keys()
            self._names |= values.keys()
            self._waiting.setdefault(step, {}).update(values)
            return
        self._trailed |= values.keys() - self.reports[last].keys()
        known = {k: v for k, v in values.items() if not last or k in self._names}
        self._late |= {k: v for k, v in values.items() if k not in known}
        self._update(last, known)

    def _report(self, values: Metrics) -> int:
        step, self._step = self._step, None
        if step is None and self.has_ranks:
            step = self._step_of(-1) if self.reports else None
            if step is None:
                raise OrchestratorError(
                    f"Several ranks print {self._objective}, and nothing says which of their "
                    r"values belong together. Number them, as in --metric 'step=epoch (\d+)', and "
                    "set trial.repeated_steps=mean. Or match only the first rank's line."
                )
        if step is not None and step in self._by_step:
            self._repeat(self._by_step[step], values)
            return self._by_step[step]
        before = self._step_of(-1) if self.reports else None
        if step is not None and before is not None and step < before:
            self._refuse(f"went back from step {before:g} to {step:g}")
        if len(self.reports) == MAX_REPORTS:
            raise OrchestratorError(
                f"The command made more than {MAX_REPORTS:,} reports. Match or report the "
                "objective once for each validation."
            )
        if self.reports:
            self._join_late()
            self._awaited, self._trailed = self._trailed, set()
        report: Metrics = {}
        for own in list(self._waiting):
            if own is None or step is None or own <= step:
                report |= self._waiting.pop(own)
        self.ready = index = len(self.reports)
        if step is not None:
            self._by_step[step], report[REPORTED_STEP] = index, step
        self.reports.append(report | values)
        self._names |= values.keys()
        return index

    def _repeat(self, index: int, values: Metrics) -> None:
        first, again = self.reports[index][self._objective], values[self._objective]
        if repr(first) != repr(again):
            step = self._step_of(index)
            self._refuse(f"gave step {step:g} twice, with {self._objective} {first} and {again}")
        self._update(index, values, self._repeated_steps == "mean")

    def _refuse(self, what: str) -> None:
        if self._repeated_steps == "fail":
            raise OrchestratorError(
                f"The command {what}, as several ranks or inner folds do. Say what counts: "
                "trial.repeated_steps=mean or trial.repeated_steps=last."
            )

    def _join_late(self) -> None:
        if self._late:
            self._update(len(self.reports) - 1, self._late)
        self._late = {}

    def _update(self, index: int, values: Metrics, averages: bool | None = None) -> None:
        report = self.reports[index]
        if averages is None:  # A value on a line of its own repeats if the objective has.
            averages = (index, self._objective) in self._repeats
        for name, value in values.items():
            if averages and name in report:
                seen = self._repeats.setdefault((index, name), [report[name]])
                seen.append(value)
                value = statistics.mean(seen)
            if repr(report.get(name)) != repr(value):
                report[name] = value
                self.revised.add(index)
        self._names |= values.keys()
