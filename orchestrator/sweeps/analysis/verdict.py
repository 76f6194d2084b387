"""Says whether a sweep's leader is ahead by more than noise, and what puts its ranking in doubt."""

import statistics

from orchestrator.config.objective import Objective
from orchestrator.run.stored import StoredRun
from orchestrator.sweeps.analysis.effects import keys_without_effect
from orchestrator.sweeps.analysis.ranking import (
    Estimate,
    RankedConfig,
    gaps_by_seed,
    welch_margin,
    why_no_winner,
)
from orchestrator.sweeps.repeats import words_for
from orchestrator.trees import as_text, lookup


def verdict(
    leaderboard: list[RankedConfig],
    objective: Objective,
    can_confirm: bool = True,
    resume_command: str = "resume",
) -> str:
    if reason := why_no_winner(leaderboard, objective):
        return f"There is no winner: {reason}"
    sound = [s for s in leaderboard if s.estimate and not any(t.broken for t in s.trials)]
    ruled_out = _ruled_out(sound)
    sound = [ranked for ranked in sound if ranked.can_win]
    advice = f" To test it on fresh seeds: {resume_command} sweep.confirm=2" if can_confirm else ""
    sentences = [
        objective.warning(),
        _swept_seeds(sound, objective),
        _idle_keys(sound),
        ruled_out,
        _front(sound, objective),
        _lead(sound, objective, advice) if sound or not ruled_out else None,
    ]
    return " ".join(filter(None, sentences))


def _ruled_out(sound: list[RankedConfig]) -> str | None:
    if not (failing := [ranked for ranked in sound if ranked.unmet]):
        return None
    broken = ", ".join(dict.fromkeys(text for ranked in failing for text in ranked.unmet))
    if len(failing) == len(sound):
        return f"No configuration meets objective.require ({broken}), so there is no winner."
    return f"{len(failing)} configuration(s) cannot win: they break objective.require ({broken})."


def _front(sound: list[RankedConfig], objective: Objective) -> str | None:
    if not (count := sum(ranked.on_front for ranked in sound)):
        return None
    return f"{count} configuration(s) are on the Pareto front. They rank by {objective.metric}."


def _lead(sound: list[RankedConfig], objective: Objective, advice: str) -> str:
    if not sound:
        return "No configuration has a result from all of its seeds."
    if len(sound) == 1:
        return f"Only one configuration has a result: {objective.metric} {sound[0].estimate}."
    fresh = bool(sound[0].confirmed and sound[1].confirmed)
    first, second = (s.confirmed if fresh else s.search for s in sound[:2])
    untested = "The lead was not tested against seed noise"
    if first is None or second is None:
        return f"{untested}: the leader and the runner-up share no finished seeds."
    figures = f"{objective.metric} {first} against {second}"
    if is_negligible := f"{first.mean:.4g}" == f"{second.mean:.4g}":
        figures += ", a negligible gap"
    if _was_extended_alone([trial for ranked in sound[:2] for trial in ranked.trials]):
        return f"{untested}, since their trials were given different lengths ({figures})."
    if any(t.cut_short for s in sound[:2] for t in s.trials if t.info.confirms == fresh):
        return f"{untested}, since not all of their trials ran to the end ({figures}).{advice}"
    if min(len(first.values), len(second.values)) < 2:
        return f"{untested}, since one seed cannot show that noise ({figures}).{advice}"
    if len(set(first.values)) == len(set(second.values)) == 1:
        return f"{untested}, since every seed gave the same score ({figures})."
    seeds, noise = words_for(sound[0].trials[0], fresh)
    if (gaps := gaps_by_seed(first, second)).count >= 2:
        gap, margin = gaps.mean, gaps.margin or 0.0
        basis = f"{figures}, paired over {gaps.count} {seeds}"
    else:
        gap, margin = first.mean - second.mean, welch_margin(first, second)
        basis = f"{figures}, over {first.count} {seeds}"
    if is_negligible:
        return f"The leader cannot be told from the runner-up ({basis})."
    if objective.sign * gap > margin:
        return f"The leader beats the runner-up by more than {noise}, at 95% ({basis})."
    return f"The leader cannot be told from the runner-up: the gap is within {noise} ({basis})."


def _was_extended_alone(trials: list[StoredRun]) -> bool:
    keys = [key for key in ("train.epochs", "train.steps") if key not in trials[0].info.params]
    return any(len({repr(lookup(t.record.config, key)) for t in trials}) > 1 for key in keys)


def _swept_seeds(sound: list[RankedConfig], objective: Objective) -> str | None:
    """`seed=1,2,3` makes a row of each seed, so the first row is merely the luckiest."""
    by_setting: dict[str, list[float]] = {}
    for ranked in sound:
        params = dict(ranked.trials[0].info.params)
        if params.pop("seed", None) is not None and ranked.search:
            setting = " ".join(f"{key}={as_text(value)}" for key, value in params.items())
            by_setting.setdefault(setting, []).append(ranked.search.mean)
    if all(len(values) < 2 for values in by_setting.values()):
        return None
    best = max(by_setting, key=lambda s: objective.sign * statistics.fmean(by_setting[s]))
    return (
        "seed is swept, so the first row is the luckiest seed. The best mean over seeds is "
        f"{objective.metric} {Estimate(by_setting[best])}{f', for {best}' if best else ''}. "
        "sweep.seeds=N ranks by that mean."
    )


def _idle_keys(sound: list[RankedConfig]) -> str | None:
    idle = keys_without_effect([trial for ranked in sound for trial in ranked.trials])
    if not idle:
        return None
    return (
        f"{', '.join(idle)} changed nothing: trials that differ there recorded the very same "
        "numbers. Check the spelling, and that the training reads it."
    )
