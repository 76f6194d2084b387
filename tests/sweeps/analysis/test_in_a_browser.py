"""The report and MLflow's own UI in headless Chromium, against what `runs` says."""

import os
import re
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from orchestrator.sweeps.analysis.leaderboard import number_text
from tests.support import QUICK, is_alive, wait_until
from tests.tracking.gateway import PASSWORD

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
        page = browser.new_page(
            viewport={"width": 1280, "height": 760},
            http_credentials={"username": "me", "password": PASSWORD},
        )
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
        "all => all.filter(c => c.isConnected).map(c => [c.parentNode.getAttribute('row-index'), "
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
        run = row["Run Name"].split()[-1]
        trial, entry = trials[run], entries[run]
        assert row["orchestrator.status"] == ("pruned" if trial["pruned"] else trial["status"])
        assert int(row["epochs"]) == trial["epochs"]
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
    if kind == "commands":
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("output.log", exact=True).first.click()
        expect(page.get_by_text("loss 9.1")).to_be_visible()
        keep_screenshot(page, "log.png")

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


def assert_columns_survive(page, count):
    """Reload, and Back from a trial."""

    def shown():
        changing = ("runDateAndNestInfo", "duration", "Run Name")
        rows = table_of_runs(page, count)
        return [{key: text for key, text in row.items() if key not in changing} for row in rows]

    before = shown()
    page.reload()
    wait_until(lambda: shown() == before, seconds=40)
    page.locator(".ag-pinned-left-cols-container").get_by_role("link").first.click()
    expect(page.get_by_role("tab", name="Model metrics")).to_be_visible()
    page.go_back()
    wait_until(lambda: shown() == before, seconds=40)


# With `hold`, the best trial stays in its third epoch, while the others are paused.
HOLDING = """
import os, time

def train(config, context):
    done = (context.restore() or {"done": 0})["done"]
    for _ in context.epochs():
        while done == 2 and os.path.exists(config["vars"]["hold"]):
            time.sleep(0.1)
        done += 1
        context.report({"val_loss": config["optim"]["lr"] / done}, state={"done": done})
"""


def test_a_live_sweep_on_ray_is_a_leaderboard_on_a_server_with_a_password(
    shell, gateway, page, tmp_path
):
    (tmp_path / "holding.py").write_text(HOLDING)
    (hold := tmp_path / "hold").touch()
    own = ("--config-dir", tmp_path, "trainer._target_=holding.train", f"+vars.hold={hold}")
    plan = ("sweep.scheduler=promote", "sweep.promote.grace_epochs=1", "sweep.max_concurrent=1")
    words = ("optim.lr=0.4,0.1,0.3", "train.epochs=3", "objective.metric=val_loss")
    driver = shell.start("-m", "--json", *own, *plan, *words, *gateway.words)

    def standings():
        runs = [run.data for run in gateway.runs() if "rank" in run.data.metrics]
        return {
            (r.metrics["rank"], r.metrics["epochs"], r.tags["orchestrator.status"]) for r in runs
        }

    live = {(1, 2, "running"), (2, 1, "paused"), (3, 1, "paused")}
    wait_until(lambda: time.sleep(0.5) or standings() == live, driver, seconds=150)
    page.set_viewport_size({"width": 1900, "height": 760})
    open_mlflow(page, shell.ok("ui", *gateway.words)["url"])
    shown = [(row["best_val_loss"], row["optim.lr"]) for row in table_of_runs(page, 3)]
    assert shown == [("0.05", "0.1"), ("0.3", "0.3"), ("0.4", "0.4")]
    keep_screenshot(page, "live.png")
    # A server of someone else's keeps the columns only when asked to.
    page.get_by_role("button", name="Override saved view").click()
    assert_columns_survive(page, 3)

    driver.send_signal(signal.SIGTERM)
    assert shell.finish(driver).json["status"] == "interrupted"
    assert standings() == {(rank, epochs, "interrupted") for rank, epochs, _ in live}
    (parent,) = (run for run in gateway.runs() if "rank" not in run.data.metrics)
    assert parent.data.metrics["best_val_loss"] == 0.05


def test_ui_serves_on_loopback_keeps_its_columns_and_shows_the_curves(
    tracked_cli, shell, page, tmp_path
):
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
    expect(page.get_by_role("gridcell", name="finished").first).to_be_in_viewport(ratio=1)
    assert_columns_survive(page, 3)

    page.locator("label:has(input[value=CHART])").click()
    curves = page.locator(".js-plotly-plot").first
    expect(curves.locator(".scatterlayer .js-line").nth(2)).to_be_in_viewport()
    expect(page.get_by_role("heading", name="neg_loss", exact=True)).to_be_in_viewport()
    keep_screenshot(page, "curves.png")

    ui.send_signal(signal.SIGTERM)
    ended = shell.finish(ui)
    assert (ended.status, "Warning" in ended.err) == (128 + signal.SIGTERM, False)
    wait_until(lambda: not any(map(is_alive, family)), seconds=10)
