"""What the user may say about a table."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.data.dataset import DataConfig
from orchestrator.data.plain_text import Encoding
from orchestrator.errors import BadInput
from orchestrator.schema import Text
from orchestrator.tables.columns.fitted import DateOrder, Spelling


def _as_list(given: Any) -> Any:
    return [given] if type(given) in (str, int) else given


def _as_delimiter(given: str) -> str:
    mark = "\t" if given in ("tab", "\\t") else given
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0':
        raise ValueError(f"should be tab or one ASCII character, such as ';', found {given!r}.")
    return mark


def _checked_date_format(given: str) -> str:
    if re.search("%:?[zZ]", given):
        raise ValueError("it cannot hold a time zone. Times that have one are read without it.")
    example = datetime(2024, 1, 31)
    try:
        if datetime.strptime(example.strftime(given), given).year == example.year:
            return given
    except (ValueError, re.error):
        pass
    raise ValueError(f"should be a strftime format with a year, as %y/%m/%d is, found {given!r}.")


Delimiter = Annotated[str, AfterValidator(_as_delimiter)]
DateFormat = Annotated[str, AfterValidator(_checked_date_format)]
Names = Annotated[list[Text], BeforeValidator(_as_list)]
_GIVE_A_TABLE = "Give a table, such as a CSV, Excel, JSON Lines or Parquet file."


class LabelledTable(DataConfig):
    """Any dataset whose examples are the rows of a table."""

    HAS_FOLDS = True

    test_path: Text | None = None
    label: Text | None = None
    # Follows task.name. Unless it is classification or regression, the labels decide.
    task: str | None = None
    # A column whose values never lie on both sides of a split, or whose latest rows validate.
    group: Text | None = None
    time: Text | None = None
    missing: Names = ["NA", "N/A", "#N/A", "NaN", "NULL", "?"]
    decimal: Literal["point", "comma"] | None = None
    dates: DateOrder | None = None
    # While unset, these two are not stored, so that earlier runs keep their cached data.
    date_format: DateFormat | None = Field(default=None, exclude_if=lambda given: given is None)
    delimiter: Delimiter | None = Field(default=None, exclude_if=lambda given: given is None)
    match_case: bool = False
    encoding: Encoding | None = None
    sheet: Text | None = None
    # The names of the columns, for a file with no header.
    columns: Names = []
    quotes: bool | None = None
    # Of the rules by which files are read. A stored run keeps its own.
    version: Literal[1, 2, 3] = 3

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.group and self.time:
            raise ValueError("a table is split by data.group or by data.time, not by both.")
        return self

    def spelling(self) -> Spelling:
        return Spelling(habits={}, **self.model_dump(include=set(Spelling.model_fields)))

    def files(self) -> list[Path]:
        """Those whose change makes it another dataset."""
        if self.path is None:
            raise BadInput(f"data.path: it is not set. {_GIVE_A_TABLE}")
        files = []
        for key, given in (("path", self.path), ("test_path", self.test_path or self.path)):
            if not (path := Path(given)).exists():
                raise BadInput(f"data.{key}: {given} does not exist. {_GIVE_A_TABLE}")
            files += [path, *sorted(file for file in path.rglob("[!._]*") if file.is_file())]
        return files


class TableOptions(LabelledTable):
    # Columns whose kind is not left to their cells.
    numeric: Names = []
    categorical: Names = []
    ignore: Names = []
    max_categories: int = Field(default=100, ge=1, le=10_000)
    # Whether a test file may have a column whose numbers lie far from all of training's.
    extrapolate: bool = Field(default=False, exclude_if=lambda given: not given)
    # Whether gradient boosting is scored on the same split.
    baseline: bool = True
