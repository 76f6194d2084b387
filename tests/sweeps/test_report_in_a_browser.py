"""The report and MLflow's own UI, in headless Chromium."""

import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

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
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        yield page
        browser.close()


def keep_screenshot(page, name):
    if folder := os.environ.get("ORCHESTRATOR_TEST_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, name), full_page=True)


def test_the_report_is_offline_and_keeps_text_as_text(cli, page):
    hostile = "<img src=x onerror=document.title=1>$\\frac$"
    cli.ok("-m", *QUICK, "optim.lr=0.01,0.03,0.1,1e30", "seed=1,2", f"name='{hostile}','b'")
    report = Path(cli.ok("report", "last", "--output", "report.html")["report"])
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    page.goto(report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    images = page.locator("img").evaluate_all("all => all.map(i => [i.alt, i.naturalWidth > 500])")
    titles = ("Learning curves", "Parallel coordinates", "Parameter importance")
    assert images == [[title, True] for title in titles]
    assert page.get_by_role("cell", name=hostile, exact=True).count() == 8
    assert page.locator(".diverged").count() == 2
    keep_screenshot(page, "report.png")


def test_trials_of_a_sweep_are_compared_in_mlflows_ui(tracked_cli, shell, page, tmp_path):
    words = ("-m", "+exp=digits", "launcher=local", "resources.cpus=1", "optim.lr=0.003,0.01,0.1")
    sweep = tracked_cli.ok(*words)
    ui = shell.start("ui", "--port", "0")
    log = tmp_path / "process-0.out"
    url = wait_until(lambda: re.search(r"http://\S+", log.read_text()), ui)[0]
    family = ui.children(recursive=True)
    sockets = [c for process in family for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    page.route("**/assistant/**", lambda route: route.abort())  # It would look for a local LLM.
    page.goto(url)
    page.get_by_role("gridcell").filter(has_text=sweep["name"]).get_by_role("button").first.click()
    names = [trial["name"] for trial in sweep["trials"]]
    for name in names:
        page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("link", name="neg_loss", exact=True).first.click()

    for name, trial in zip(names, sweep["trials"], strict=True):
        last = f"{history(trial)[-1]['neg_loss']} (step=10)"
        expect(page.get_by_role("row").filter(has_text=name)).to_contain_text(last)
        expect(page.get_by_text(f"{name} (neg_loss)").first).to_be_visible()
    expect(page.locator(".scatterlayer .js-line").nth(2)).to_be_visible()
    for close in page.get_by_role("button", name="Close").all():
        close.click()
    keep_screenshot(page, "mlflow.png")

    ui.send_signal(signal.SIGTERM)
    assert shell.finish(ui).status == 128 + signal.SIGTERM
    wait_until(lambda: not any(map(is_alive, family)), seconds=10)
