"""`report`: a sweep as one HTML page."""

from orchestrator.api.results import SweepResult
from orchestrator.store.files import replace_file
from orchestrator.store.paths import AnyPath

REPORT_FILE = "report.html"


def write_report(result: SweepResult, path: AnyPath) -> None:
    from orchestrator.sweeps.report.page import report_page

    page = report_page(
        result.name,
        result.standings,
        result.space,
        result.objective,
        result.verdict,
        result.lineage,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, page.encode(errors="replace"))
