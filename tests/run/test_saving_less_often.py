"""`checkpoint.every`."""

import pytest

from orchestrator.store.checkpoints import Checkpoint
from tests.support import QUICK, assert_same_run, crash_states, history

pytestmark = pytest.mark.usefixtures("without_pictures")
# The rate falls, so the first epoch stays the best.
WORDS = *QUICK, "train.epochs=8", "schedule=cosine", "objective.metric=lr", "objective.mode=max"
EVERY = "checkpoint.every=3"


@pytest.fixture
def saved(monkeypatch):
    epochs, save = [], Checkpoint.save

    def noting(path, manifest, *states):
        epochs.append(manifest.epoch)
        return save(path, manifest, *states)

    monkeypatch.setattr(Checkpoint, "save", noting)
    return epochs


def test_a_new_best_and_the_end_are_saved_all_the_same(cli, saved):
    run = cli.ok(*WORDS, EVERY)
    assert saved == [1, 4, 7, 8]
    assert_same_run(run, cli.ok(*WORDS))


def test_a_run_that_stops_is_saved_there(cli, saved):
    run = cli.ok(*WORDS, EVERY, "train.patience=2")
    assert (run["status"], saved, len(history(run))) == ("stopped", [1, 3], 3)


def test_a_kill_between_any_two_writes_loses_no_report_and_looks_like_no_damage(cli, tmp_path):
    with crash_states(tmp_path / "outputs", tmp_path / "states", every=2) as states:
        whole = cli.ok(*WORDS, EVERY)
    states = [state for state in states if any(state.glob("runs/[!.]*/run.json"))]
    assert len(states) > 10
    for state in states:
        done = cli("resume", "last", f"output_dir={state}", "--json")
        assert "damaged" not in done.err
        assert_same_run(done.json, whole)


@pytest.mark.parametrize(
    "word", ["checkpoint.every_minutes=1", "trainer._target_=torch.add", "checkpoint.every=0"]
)
def test_what_it_cannot_be_combined_with_is_refused(cli, word):
    assert "every" in cli.refused(*QUICK, EVERY, word)
