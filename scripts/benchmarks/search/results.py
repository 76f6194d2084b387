"""Runs a method on tasks and seeds, and keeps each result in a file so that it is made once."""

import json
from pathlib import Path

import numpy as np

from .tasks import EPOCHS, Trainer

TRAININGS = (2.5, 5, 10, 20)


class Results:
    def __init__(self, path: Path, distinct: bool) -> None:
        self._path, self._distinct = path, distinct
        lines = path.read_text().splitlines() if path.exists() else []
        self._known = {tuple(key): regret for *key, regret in map(json.loads, lines)}

    def regrets(self, name, method, tasks, seeds, trainings, longest=None, timed=False):
        """By task and seed. A method that ignores its budget is run once, for the `longest`.

        A `timed` one has the seconds of so many trainings, however many epochs fit into them.
        """
        found = np.empty((len(tasks), seeds))
        for seed, index in np.ndindex(seeds, len(tasks)):
            task = tasks[index]
            key = (name, task.name, seed, self._distinct)
            if (*key, trainings) not in self._known:
                budgets = [n for n in TRAININGS if n <= longest] if longest else [trainings]
                trainer = Trainer(task, self._distinct)
                method(trainer, budget=int(max(budgets) * EPOCHS), seed=task.seed + seed)
                for budget in budgets:
                    epochs = None if timed else int(budget * EPOCHS)
                    self._keep((*key, budget), trainer.regret(epochs))
            found[index, seed] = self._known[*key, trainings]
        return found

    def _keep(self, key, regret):
        self._known[key] = regret
        with self._path.open("a") as file:
            file.write(json.dumps([*key, regret]) + "\n")
