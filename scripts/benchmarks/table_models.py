"""The test error of `+exp=table`, divided by that of scikit-learn's `HistGradientBoosting`.

The tables are scikit-learn's own, or the CSV files of a given folder, whose label is named `y`.
A label of text is a class. Boosting trains on the rows that the network trains and validates on.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, metrics
from sklearn.model_selection import train_test_split

import orchestrator

MOST_ROWS = 12_000
MODELS = ("table_binned", "table_mlp")


def tables(folder: Path | None) -> Iterator[tuple[str, pd.DataFrame]]:
    if folder:
        yield from ((path.stem, pd.read_csv(path)) for path in sorted(folder.glob("*.csv")))
        return
    for name in ("breast_cancer", "diabetes", "digits", "wine"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
        yield name, x.assign(y=y if name == "diabetes" else y.map("class {}".format))


def boosted(train: pd.DataFrame, test: pd.DataFrame, has_classes: bool) -> dict[str, float]:
    x, test_x = train.drop(columns="y"), test.drop(columns="y")
    if not has_classes:
        trees = ensemble.HistGradientBoostingRegressor(random_state=0).fit(x, train.y)
        return {"rmse": metrics.root_mean_squared_error(test.y, trees.predict(test_x))}
    trees = ensemble.HistGradientBoostingClassifier(random_state=0).fit(x, train.y)
    return {
        "loss": metrics.log_loss(test.y, trees.predict_proba(test_x), labels=trees.classes_),
        "err1": 100 * (1 - trees.score(test_x, test.y)),
    }


def compare(table: pd.DataFrame, seed: int, folder: Path) -> list[dict[str, float]]:
    """The errors of boosting, and then of each model, on one split."""
    has_classes = not pd.api.types.is_numeric_dtype(table.y)
    table = table.sample(min(len(table), MOST_ROWS), random_state=seed)
    texts = table.drop(columns="y").select_dtypes(exclude="number").columns
    table = table.astype(dict.fromkeys(texts, "category"))
    train, test = train_test_split(
        table, test_size=0.25, random_state=seed, stratify=table.y if has_classes else None
    )
    train.to_csv(folder / "train.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    errors = [boosted(train, test, has_classes)]
    for model in MODELS:
        run = orchestrator.train(
            *("+exp=table", f"model={model}", f"seed={seed}", "launcher=local"),
            *("data.label=y", f"task={'classification' if has_classes else 'regression'}"),
            *(f"data.path={folder}/train.csv", f"data.test_path={folder}/test.csv"),
            *("data.baseline=false", "resources.cpus=1", f"output_dir={folder}/runs"),
            listener=lambda event: None,
        )
        errors.append({name: run.metrics[f"test_{name}"] for name in errors[0]})
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    arguments = parser.parse_args()
    columns = [f"{model}{kind}" for model in MODELS for kind in ("", ", wrong answers")]
    print("| Table | " + " | ".join(columns) + " |\n|---|" + "---|" * len(columns))
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables(arguments.folder):
            found = [compare(table, seed, Path(folder)) for seed in range(arguments.splits)]
            theirs, *ours = np.mean([[list(e.values()) for e in split] for split in found], 0)
            ratios = [[*(f"{ratio:.2f}" for ratio in errors / theirs), ""][:2] for errors in ours]
            print(f"| {name} | " + " | ".join(np.ravel(ratios)) + " |", flush=True)


if __name__ == "__main__":
    main()
