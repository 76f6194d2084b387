import pytest

from orchestrator.config.objective import Objective
from orchestrator.errors import BadInput
from orchestrator.store.migrations import migrate_record
from tests.support import QUICK, write_experiment

LOWER = """val_ppl perplexity fid wer nll bpc val_rmse val_mae mse val_err1 top1error valLoss
    eval/loss loss_per_token dice_loss accuracy_error neg_log_likelihood epoch_seconds
    val_cross_entropy brier_score parameters val_loss_epoch loss/val loss_d"""
HIGHER = """neg_loss val_neg_loss neg_log_loss val_acc acc@5 accuracy val_macro_f1 macroF1 mIoU
    mAP50 val_r2 val_auc roc_auc_score rougeL eval_exact_match samples_per_second terrain_iou
    episode_reward_mean log_likelihood acc_top1 f1_macro"""
# With the direction that earlier releases guessed.
UNKNOWN = {
    **dict.fromkeys(("score", "val_l1", "val_return_time", "val_map_dist"), "max"),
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
def test_an_unknown_name_is_refused_but_a_stored_run_keeps_its_guess(name, direction):
    with pytest.raises(BadInput, match=r"objective\.mode=min or"):
        Objective(metric=name).require_sound()
    Objective(metric=name, mode="min").require_sound()
    stored = {"format_version": 1, "config": {"objective": {"metric": name, "mode": "auto"}}}
    migrate_record("run.json", stored)
    assert Objective.parse(stored["config"]["objective"]).direction == direction


def test_a_command_is_refused_before_it_starts(cli, tmp_path):
    words = ("-m", "x=1,2", "launcher=local", "--metric")
    command = ("--", "touch", "{x}")
    assert "objective.mode" in cli.refused(*words, r"val_l1=(\S+)", *command)
    assert "never chooses" in cli.refused(*words, r"test/acc=(\S+)", *command)
    assert not list(tmp_path.iterdir())


def test_test_data_never_chooses_however_it_is_spelt():
    names = "test_acc test/acc Test_acc test-acc acc_test eval_test_accuracy testAcc testloss"
    names += " testscore testtop1 testl1 testb_acc finaltest_acc tst_acc"
    for name in (*names.split(), "accTest", "TEST.ACC", "testing_loss", "test1_acc"):
        for objective in (Objective(metric=name), Objective(require=[f"{name}>1"])):
            with pytest.raises(BadInput, match="never chooses"):
                objective.require_sound()
    for name in ("latest_loss", "contest_acc", "tests_passed", "val_unit_test_rate", "val_ttest"):
        Objective(metric=name, mode="max").require_sound()


def test_a_mode_against_the_name_is_obeyed_and_remarked_on():
    objective = Objective(metric="val_acc", mode="min")
    assert objective.describe() == "minimising val_acc"
    assert "higher is usually better" in objective.warning()


def test_a_mode_does_not_outlive_its_metric(cli, tmp_path):
    words = write_experiment(tmp_path, "mine", "objective: {metric: distance, mode: min}")

    def mode(*overrides):
        return cli.ok(*words, *overrides, "--cfg", "job")["objective"]["mode"]

    assert mode() == "min"
    assert mode("objective.metric=val_acc") == mode("objective.metric=score") == "auto"
    assert mode("objective.mode=min", "objective.metric=val_acc") == "min"
    run = cli.ok(*QUICK, "train.epochs=1", "objective={metric:val_loss,mode:min}")["run"]
    reloaded = cli.ok(f"reload={run}", "objective.metric=neg_loss", "--cfg", "job")
    assert reloaded["objective"]["mode"] == "auto"
