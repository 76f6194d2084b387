"""What the user may say about a table."""

from typing import Literal

from pydantic import Field

from orchestrator.data.dataset import DataConfig
from orchestrator.data.plain_text import Encoding
from orchestrator.schema import Text


class TableOptions(DataConfig):
    test_path: Text | None = None
    label: Text | None = None
    # Follows task.name. Unless it is classification or regression, the labels decide.
    task: str | None = None
    # Columns whose kind is not left to their cells.
    numeric: list[Text] = []
    categorical: list[Text] = []
    ignore: list[Text] = []
    max_categories: int = Field(default=100, ge=1, le=10_000)
    missing: list[Text] = ["NA", "N/A", "#N/A", "NaN", "NULL", "?"]
    decimal: Literal["point", "comma"] | None = None
    match_case: bool = False
    encoding: Encoding | None = None
