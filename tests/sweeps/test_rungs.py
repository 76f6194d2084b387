"""A worker waits for the driver only where there is something to decide."""

import pytest

from orchestrator.launch.dispatch import Dispatcher
from orchestrator.run.events import awaits_decision
from tests.support import QUICK

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.mark.parametrize(
    ("words", "epochs"),
    [
        (("sweep.scheduler=asha",), {1, 3, 9}),
        (("sweep.scheduler=promote",), set()),
        (("sweep.scheduler=promote", "sweep.budget_epochs=40"), set()),
        (("sweep.scheduler=none", "sweep.budget_epochs=100"), set()),
        # Epochs that are set aside for a trial which is then pruned would be lost to the others.
        (("sweep.scheduler=asha", "sweep.budget_epochs=100"), set(range(1, 11))),
    ],
)
def test_the_epochs_after_which_a_trial_waits(cli, monkeypatch, words, epochs):
    waited, report = set(), Dispatcher.report

    def noting(dispatcher, event):
        if awaits_decision(event):
            waited.add(event.line["epoch"])
        report(dispatcher, event)

    monkeypatch.setattr(Dispatcher, "report", noting)
    cli.ok("-m", *QUICK, "data.limit=50", "train.epochs=10", "optim.lr=0.1,0.01,0.001", *words)
    assert waited == epochs
