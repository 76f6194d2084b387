"""A comparison as Markdown, CSV, LaTeX or HTML."""

import re
import unicodedata
from collections.abc import Callable
from importlib import resources

from orchestrator.config.space import label
from orchestrator.redact import printable, redact, redact_text
from orchestrator.sweeps.analysis.comparison import Comparison
from orchestrator.sweeps.analysis.leaderboard import number_text
from orchestrator.sweeps.analysis.report.spreadsheet import to_csv
from orchestrator.sweeps.analysis.rows import Interval
from orchestrator.trees import Tree

_MOST_SETTINGS = 6
_LATEX = {
    **{character: f"\\{character}" for character in "&%#_{}"},
    # After the end of a line, the first two would be read as its options.
    **{character: f"{{{character}}}" for character in "[*]`'"},
    **{character: f"\\texttt{{\\char{ord(character)}}}" for character in '\\~^"$'},
    **{character: f"${character}$" for character in "<>|"},
    "±": r"$\pm$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "…": r"\ldots{}",
    "ß": r"\ss{}",
}
# Grave, acute, circumflex, tilde, diaeresis, ring, caron and cedilla, which every TeX can set.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_GREEK = re.compile("[\u03b1-\u03be\u03c0\u03c1\u03c3-\u03c9\u0394]")


def flat_rows(comparison: Comparison) -> list[Tree]:
    """Every number in a column of its own, and unrounded: for CSV and data frames."""

    def columns(name: str, found: Tree | None) -> Tree:
        low, high = (found and found["interval"]) or (None, None)
        return {name: found and found["mean"], f"{name}_low": low, f"{name}_high": high}

    rows = []
    for row in redact(comparison.to_json())["rows"]:
        flat = {"name": row["name"], "n": row["n"]}
        for name, found in row["metrics"].items():
            flat |= columns(name, found)
        flat |= columns("difference", row["difference"])
        flat |= {key: row[key] for key in ("pairs", "epochs", "seconds")}
        flat |= {f"tuning_{key}": value for key, value in row["tuning"].items()}
        # A parameter of a script may have any name, also that of another column.
        rows.append(flat | {f"params.{k}" if k in flat else k: v for k, v in row["params"].items()})
    return rows


def table_of(comparison: Comparison) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, the rows and the notes, as people read them. All but the first hold numbers."""
    rows, metric = comparison.rows, comparison.objective.metric
    columns = [
        (comparison.by or "name", comparison.titles),
        ("n", [str(len(r.measured)) for r in rows]),
    ]
    columns += [(name, _texts([r.interval(name) for r in rows])) for name in comparison.shown]
    if len(rows) > 1:
        gaps = [comparison.difference(row, metric) or Interval() for row in rows]
        columns.append((f"Δ {metric}", _texts(gaps, "+")))
    columns.append(("epochs", [number_text(row.epochs) for row in rows]))
    if any(row.seconds for row in rows):
        columns.append(
            ("seconds", [number_text(float(f"{r.seconds:.2g}")) if r.seconds else "" for r in rows])
        )
    columns.append(("tried", [str(row.tuning.configurations) for row in rows]))
    settings = []
    for (title, _), values in zip(comparison.named, comparison.settings, strict=True):
        if others := [item for item in values.items() if item[0] != comparison.by]:
            more = len(others) - _MOST_SETTINGS
            rest = f" and {more} more" if more > 0 else ""
            settings.append(f"{title} has {label(dict(others[:_MOST_SETTINGS]))[:400]}{rest}")
    notes = [*settings, *comparison.notes, _legend(comparison)]
    header, cells = zip(*columns, strict=True)
    lines = [list(map(_plain, line)) for line in zip(*cells, strict=True)]
    return list(map(_plain, header)), lines, list(map(_plain, notes))


def _plain(text: str) -> str:
    return printable(redact_text(text))


def _texts(column: list[Interval], sign: str = "") -> list[str]:
    """With the same decimals down the column: two digits of its narrowest interval."""
    means = [abs(found.mean) for found in column if found.mean]
    scale = min((found.margin for found in column if found.margin), default=0)
    scale = max(scale or max(means, default=100) / 100, max(means, default=0) / 1e4)
    decimals = max(1 - int(f"{scale:.1e}".partition("e")[2]), 0)
    style = f".{decimals}f" if decimals <= 6 and max(means, default=0) < 1e7 else ".3g"
    return [
        ""
        if found.mean is None
        else format(found.mean, sign + style)
        + ("" if found.margin is None else f" ± {found.margin:{style}}")
        for found in column
    ]


def _legend(comparison: Comparison) -> str:
    rows, objective = comparison.rows, comparison.objective
    parts = ["Means of n runs ± their 95% t interval."]
    if not any(row.varies for row in rows):
        parts = ["Noise was not measured. For intervals: orchestrator retrain RUN sweep.seeds=5."]
    if any(row.folds for row in rows):
        parts.append("Folds share training data, so their intervals are somewhat too narrow.")
    if len(rows) > 1:
        unit = "folds" if rows[0].folds else "seeds"
        ways = [
            (title, f"paired over {n} {unit}" if (n := comparison.pairs(row)) else "unpaired")
            for title, row in comparison.named[1:]
            if row.varies and rows[0].varies
        ]
        is_uniform = len({way for _, way in ways}) == 1
        named = ways[0][1] if is_uniform else ", ".join(": ".join(pair) for pair in ways)
        how = f" ({named})" if ways else ""
        better = "higher" if objective.sign > 0 else "lower"
        parts.append(f"Δ is the difference from the first row{how}, and {better} is better.")
    return " ".join([*parts, "Epochs and seconds are per run; tried counts configurations."])


def _markdown(comparison: Comparison) -> str:
    header, lines, notes = table_of(comparison)
    rows = [list(map(_markdown_text, header)), [":--", *["--:"] * (len(header) - 1)]]
    rows += [[_markdown_text(name), *numbers] for name, *numbers in lines]
    table = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*table, "", *(f"- {_markdown_text(note)}" for note in notes)]) + "\n"


def _markdown_text(text: str) -> str:
    """An underscore inside a word is no emphasis, and stays readable."""
    marks = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)|(?<=www)\."
    text = re.sub(
        marks, lambda found: {"<": "&lt;", ">": "&gt;"}.get(found[0], f"\\{found[0]}"), text
    )
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)


def _latex(comparison: Comparison) -> str:
    """For `\\input`. It needs no package."""
    header, lines, notes = table_of(comparison)
    body = [
        " & ".join([_latex_text(name), *(_latex_number(n) for n in numbers)]) + r" \\"
        for name, *numbers in lines
    ]
    table = [
        r"\begingroup\footnotesize\setlength{\tabcolsep}{3pt}\sbox0{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\hline",
        " & ".join(map(_latex_text, header)) + r" \\",
        r"\hline",
        *body,
        r"\hline",
        r"\end{tabular}}",
        r"% With graphicx, a table that is too wide shrinks to fit.",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth",
        r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\noindent\usebox0",
        r"\par\smallskip\raggedright",
    ]
    return "\n".join([*table, *(rf"{_latex_text(note)}\par" for note in notes), r"\endgroup", ""])


def _latex_number(text: str) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r" \\cdot 10^{\1\2}", text)
    return "$" + text.replace("±", r"\pm").replace(",", "{,}") + "$" if text else ""


def _latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    return re.sub("-(?=-)", "-{}", escaped)


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    if _GREEK.fullmatch(character):
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.title() if character.isupper() else name.lower()}$"
    # XeTeX and LuaTeX can set it. pdfTeX would stop at it.
    return rf"\ifdefined\Umathchar {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"


def _html(comparison: Comparison) -> str:
    import jinja2

    from orchestrator.sweeps.analysis.report.comparison_plot import plot

    header, lines, notes = table_of(comparison)
    picture = plot(comparison, "svg").decode()
    template = resources.files(__package__).joinpath("comparison.html").read_text("utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(
        header=header, lines=lines, notes=notes, svg=picture[picture.index("<svg") :]
    )


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "markdown": _markdown,
    "csv": lambda comparison: to_csv(flat_rows(comparison)),
    "latex": _latex,
    "html": _html,
}
