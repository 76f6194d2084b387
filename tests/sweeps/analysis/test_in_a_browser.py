"""The report and MLflow's own UI in headless Chromium, against what `runs` says."""

import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator.sweeps.analysis.leaderboard import number_text
from tests.support import QUICK, history, is_alive, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# No name resolves, so neither the browser nor a page can reach beyond this machine.
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 760})
        page.set_default_timeout(40_000)
        expect.set_options(timeout=40_000)
        yield page
        browser.close()


def keep_screenshot(page, name):
    if folder := os.environ.get("ORCHESTRATOR_TEST_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, name), full_page=True)


TRAINING = (*QUICK, "launcher=ray")
PRINTS = ("--metric", r"val_loss=loss (\S+)", "--", "printf", r"loss 9.{x}\nloss {x}\nloss 8\n")
SWEEPS = {
    "plain": (*TRAINING, "optim.lr=0.003,0.1,0.01"),
    "seeds": (*TRAINING, "optim.lr=0.01,0.1", "sweep.seeds=2", "objective.metric=val_err1"),
    "pruned": (
        *TRAINING,
        *("optim.lr=0.1,1e30,0.001,0.2", "sweep.scheduler=asha", "sweep.max_concurrent=1"),
    ),
    "commands": ("x=3,1,2", *PRINTS),
}


def open_mlflow(page, url):
    page.route("**/assistant/**", lambda route: route.abort())  # It would look for a local LLM.
    page.goto(url)


def table_of_runs(page, count):
    """Each row of MLflow's table as a dict, in the order in which they are shown."""
    expect(page.locator(".ag-center-cols-container [role=row]")).to_have_count(count)
    cells = page.locator("[role=row][row-index] [role=gridcell]").evaluate_all(
        "all => all.map(c => [c.parentNode.getAttribute('row-index'), "
        "c.getAttribute('col-id'), c.innerText])"
    )
    rows = [{} for _ in range(count)]
    for index, column, text in cells:
        rows[int(index)][re.split("[`-]", column.rstrip("`"))[-1]] = text
    return rows


def assert_mlflow_agrees(page, sweep):
    metric, trials = sweep["objective"]["metric"], {t["run"]: t for t in sweep["trials"]}
    entries = {run: entry for entry in sweep["ranking"] for run in entry["runs"]}
    rows = table_of_runs(page, len(trials))
    assert [int(row["rank"]) for row in rows] == sorted(e["rank"] for e in entries.values())
    for row in rows:
        trial, entry = trials[row["orchestrator.id"]], entries[row["orchestrator.id"]]
        assert int(row["rank"]) == entry["rank"]
        assert all(float(row[key]) == value for key, value in trial["params"].items())
        if trial["status"] != "diverged":
            assert float(row[f"best_{metric}"]) == pytest.approx(trial["metrics"][metric])
        if len(entry["runs"]) > 1:
            assert float(row[f"mean_{metric}"]) == pytest.approx(entry["search"]["mean"])


def assert_report_agrees(page, sweep):
    ranking, counts = sweep["ranking"], page.locator("#counts").inner_text()
    for name in ("finished", "pruned", "diverged", "failed"):
        assert f"{sweep['counts'].get(name, 0)} {name}" in counts
    assert number_text(sweep["score"]["mean"]) in page.locator("#winner").inner_text()
    rows = page.locator("#leaderboard tr").all_inner_texts()[1:]
    assert [row.split()[1] for row in rows] == [entry["runs"][0] for entry in ranking]
    # The winner's curve is drawn last.
    points = page.locator(".figure").first.locator(".trace").last.locator(".point")
    points.first.scroll_into_view_if_needed()
    one, other = (points.nth(number).bounding_box() for number in (0, 1))
    between = [(one[at] + other[at] + one["width"]) / 2 for at in "xy"]
    page.mouse.move(*between)
    ((key, value),) = sweep["best_params"].items()
    expect(page.locator(".hovertext")).to_contain_text(f"{sweep['best']}{key}={value}")


@pytest.mark.parametrize("kind", SWEEPS)
def test_a_server_and_the_report_agree_with_runs(
    tracked_cli, shared_ray, mlflow_server, page, kind
):
    server = (f"tracking.uri={mlflow_server.url}", "tracking.experiment=views")
    done = tracked_cli("-m", "--json", *server, *SWEEPS[kind])
    sweep = tracked_cli.ok("runs", "last")
    if kind == "pruned":
        assert sweep["counts"] == {"finished": 2, "pruned": 1, "diverged": 1}

    # Columns that do not fit are not drawn, and a server opens its assistant's panel beside them.
    page.set_viewport_size({"width": 1900, "height": 760})
    open_mlflow(page, re.search(r"View: +(\S+)", done.err)[1])
    assert_mlflow_agrees(page, sweep)
    keep_screenshot(page, f"mlflow-{kind}.png")
    page.get_by_role("link", name=sweep["best"]).first.click()
    expect(page.get_by_text(f"trials/{sweep['best']}").first).to_be_visible()
    keep_screenshot(page, f"run-{kind}.png")

    page.goto(Path(tracked_cli.ok("report", "last", "--output", "r.html")["report"]).as_uri())
    assert_report_agrees(page, sweep)
    keep_screenshot(page, f"report-{kind}.png")


def test_the_report_is_offline_and_keeps_text_as_text(cli, page):
    hostile = "<img src=x onerror=document.title=1>$\\frac$"
    cli.ok("-m", *QUICK, "optim.lr=0.01,0.03,0.1,1e30", "seed=1,2", f"name='{hostile}','b'")
    report = Path(cli.ok("report", "last", "--output", "report.html")["report"])
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    page.goto(report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    for title in ("Learning curves", "Score by value", "Parallel coordinates"):
        expect(page.get_by_role("figure", name=title).locator(".trace").first).to_be_attached()
    assert page.get_by_role("cell", name=hostile, exact=True).count() == 8
    assert page.locator("img").count() == 0
    assert "2 diverged" in page.locator("#counts").inner_text()
    expect(page.get_by_text("diverged or failed, and are red")).to_have_count(3)
    expect(page.locator("#leaderboard tr").nth(1)).to_be_in_viewport()


def test_ui_serves_on_loopback_and_trials_can_be_compared(tracked_cli, shell, page, tmp_path):
    words = ("-m", "+exp=digits", "launcher=local", "resources.cpus=1", "optim.lr=0.003,0.01,0.1")
    sweep = tracked_cli.ok(*words)
    ui = shell.start("ui", "--port", "0")
    log = tmp_path / "process-0.out"
    url = wait_until(lambda: re.search(r"http://\S+", log.read_text()), ui)[0]
    family = [ui, *ui.children(recursive=True)]
    sockets = [c for process in family for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    open_mlflow(page, url)
    assert_mlflow_agrees(page, sweep)
    for trial in sweep["trials"]:
        page.get_by_role("row").filter(has_text=trial["run"]).get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("link", name="neg_loss", exact=True).first.click()

    for trial in sweep["trials"]:
        last = f"{history(trial)[-1]['neg_loss']} (step=10)"
        expect(page.get_by_role("row").filter(has_text=trial["run"])).to_contain_text(last)
    expect(page.locator(".scatterlayer .js-line").nth(2)).to_be_visible()
    keep_screenshot(page, "curves.png")

    ui.send_signal(signal.SIGTERM)
    ended = shell.finish(ui)
    assert (ended.status, "Warning" in ended.err) == (128 + signal.SIGTERM, False)
    wait_until(lambda: not any(map(is_alive, family)), seconds=10)
