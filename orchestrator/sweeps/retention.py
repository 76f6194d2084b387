"""Keeps a sweep's checkpoints within `sweep.max_disk_gb`."""

from orchestrator.store.files import remove_folder
from orchestrator.store.runs import RunFolder
from orchestrator.sweeps.study import Study
from orchestrator.trial.summary import Trial


class Retention:
    """Removes the worst configurations' checkpoints first, and never their metrics.

    It spares the leaders, and every configuration with a trial that a resume would take up.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._bytes: dict[RunFolder, int] = {}
        # How many trials have lost their checkpoints.
        self.removed = 0

    def count(self, trial: Trial) -> None:
        files = trial.folder.checkpoints.glob("*/*")
        self._bytes[trial.folder] = sum(path.stat().st_size for path in files)

    def enforce(self) -> None:
        settings = self._study.config.sweep
        excess = sum(self._bytes.values()) - settings.max_disk_gb * 1e9
        if excess <= 0:
            return
        settled = [standing for standing in self._study.standings() if standing.settled]
        for standing in reversed(settled[max(settings.keep_top, settings.confirm) :]):
            if any(trial.outcome and trial.outcome.status == "failed" for trial in standing.trials):
                continue
            for trial in standing.trials:
                if excess > 0 and self._bytes.get(trial.folder):
                    remove_folder(trial.folder.checkpoints)
                    excess -= self._bytes.pop(trial.folder)
                    self.removed += 1
