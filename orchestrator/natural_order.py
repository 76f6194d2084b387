"""Sorts names as people count, so that part.2 comes before part.10."""

import re


def natural(name: object) -> list[str | int]:
    parts = re.split(r"(\d{1,9})", str(name))
    return [int(part) if part.isdecimal() else part for part in parts]
