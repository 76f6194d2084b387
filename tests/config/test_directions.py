import pytest

from orchestrator.config.objective import Objective
from tests.support import QUICK, write_experiment

LOWER = """val_ppl perplexity fid wer nll bpc val_rmse val_mae mse val_err1 top1error valLoss
    eval/loss loss_per_token dice_loss accuracy_error neg_log_likelihood epoch_seconds
    val_cross_entropy brier_score parameters"""
HIGHER = """neg_loss val_neg_loss neg_log_loss val_acc acc@5 accuracy val_macro_f1 macroF1 mIoU
    mAP50 val_r2 val_auc roc_auc_score rougeL eval_exact_match samples_per_second terrain_iou
    episode_reward_mean log_likelihood"""
# With the direction that the first release took, wherever that was no accident of spelling.
UNKNOWN = {
    "score": "max",
    "distance": "max",
    "top1": "max",
    "accuracy_drop": "max",
    "neg_recall": "max",
    "lossless_ratio": "max",
    "ferry_speed": "max",
    "valloss": "min",
    "nrmse": "min",
    "loss_gap": "min",
    **dict.fromkeys(("jaccard_distance", "1-auc", "val/1-acc", "time_to_accuracy"), "max"),
    **dict.fromkeys(("latency_speedup", "cost_savings"), "max"),
}


@pytest.mark.parametrize(("names", "direction"), [(LOWER, "min"), (HIGHER, "max")])
def test_well_known_names_need_no_mode(names, direction):
    objectives = [Objective(metric=name) for name in names.split()]
    assert [o.metric for o in objectives if o.direction != direction or o.warning()] == []


@pytest.mark.parametrize(("name", "direction"), UNKNOWN.items())
def test_an_unknown_name_runs_with_a_warning_that_asks_for_the_mode(name, direction):
    assert Objective(metric=name).direction == direction
    assert "objective.mode=min or" in Objective(metric=name).warning()
    assert Objective(metric=name, mode="min").warning() is None


def test_a_mode_against_the_name_is_obeyed_and_remarked_on():
    objective = Objective(metric="val_acc", mode="min")
    assert objective.describe() == "minimising val_acc"
    assert "higher is usually better" in objective.warning()


def test_a_mode_does_not_outlive_its_metric(cli, tmp_path):
    words = write_experiment(tmp_path, "mine", "objective: {metric: distance, mode: min}")

    def mode(*overrides):
        return cli.ok(*words, *overrides, "--cfg", "job")["objective"]["mode"]

    assert mode() == mode("objective.metric=other_distance") == "min"
    assert mode("objective.metric=val_acc") == "auto"
    assert mode("objective.mode=min", "objective.metric=val_acc") == "min"
    run = cli.ok(*QUICK, "train.epochs=1", "objective={metric:val_loss,mode:min}")["run"]
    reloaded = cli.ok(f"reload={run}", "objective.metric=neg_loss", "--cfg", "job")
    assert reloaded["objective"]["mode"] == "auto"
