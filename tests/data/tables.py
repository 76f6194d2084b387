"""A small table of houses, and ways to save it."""

import csv
import io

import numpy as np


def houses(count=60, seed=0):
    """The price follows from the other columns, and the kind from the rooms."""
    random = np.random.default_rng(seed)
    rows = [["Größe", "rooms", "city", "kind", "price"]]
    for number in range(count):
        size, rooms = round(random.uniform(500, 2500), 2), int(random.integers(1, 7))
        city = ["Zürich", "Köln", "Paris, TX"][number % 3]
        price = round(200 * size + 9000 * rooms + 80_000 * (city == "Zürich") + 0.5, 2)
        rows.append([size, rooms, city, "flat" if rooms < 4 else "villa", price])
    return rows


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def save(path, rows):
    path.write_text(as_csv(rows), "utf-8")
    return path
