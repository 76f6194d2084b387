"""Optuna runs a shell script for each trial and reads its score. It keeps them in SQLite."""

import subprocess
import sys

import optuna

if __name__ == "__main__":
    trials, at_once, script = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]

    def objective(trial: optuna.Trial) -> float:
        x = trial.suggest_int("x", 0, trials)
        return float(subprocess.check_output(["sh", "-c", script, str(x)]).split()[1])

    study = optuna.create_study(
        storage="sqlite:///study.db", sampler=optuna.samplers.RandomSampler(0)
    )
    study.optimize(objective, trials, n_jobs=at_once)
