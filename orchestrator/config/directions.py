"""What a metric's name says for sure: whether it is better high or low, and if it is a test's."""

import re
from itertools import takewhile
from typing import Literal, TypeAlias

Direction: TypeAlias = Literal["min", "max"]

_LOSSES = r"loss(es)?|logloss|err(ors?)?"
_LOWER = re.compile(
    rf"{_LOSSES}|perplexity|ppl|nll|bp[bcdw]|xent|b?ce|crossentropy|kld?|r?msl?e|mae|s?mape|mase|"
    r"crps|brier|ece|[cew]er|fid|kid|lpips|regret|cost|seconds|latency|runtime|parameters"
)
_LIKELIHOODS = r"(log)?likelihood|loglik|elbo"
_HIGHER = re.compile(
    rf"{_LIKELIHOODS}|acc(uracy)?|f1|fbeta|fscore|precision|recall|sensitivity|specificity|"
    r"auc|auroc|auprc|m?ap|m?iou|dice|jaccard|r2|mcc|matthews|kappa|pearsonr?|spearmanr?|"
    r"(sacre)?bleu|rouge(l|lsum)?|meteor|chrf|exactmatch|psnr|ssim|ndcg|mrr|rewards?|returns?|"
    r"throughput|per(sec|second)"
)
# A name with one of these is about a metric, and may point either way: `accuracy_drop`.
_DERIVED = re.compile(
    r"gap|drop|diff(erence)?|delta|change|gain|improvement|reduction|decrease|increase|"
    r"std|stddev|var|variance|inv|inverse|minus|neg|negative|"
    r"distance|to|until|free|speedup|savings?|degradation|forgetting|deficit|miss(es)?"
)
_SPLIT = r"train|val|valid|validation|dev|eval|test|best|mean|avg"
# These may follow the word that decides. After any other, as in `return_time`, it does not.
_QUALIFIER = re.compile(
    rf"{_SPLIT}|score|rate|value|micro|macro|weighted|balanced|norm|normali[sz]ed|total|sum|"
    r"median|overall|epoch|step|ema|final|last|pct|percent|idx|dataloader|roc|pr|top\d*|[a-z]?\d*"
)
# What follows one of these only says where it was measured: `loss_per_token`.
_PREPOSITIONS = ("per", "at", "on", "of")
_COMPOUNDS = re.compile(r"\b(cross) (entropy)\b|\b(exact) (match)\b|\b(per) (sec|second)\b")


def by_name(metric: str) -> Direction | None:
    """From whole words alone, so that `lossless_ratio` is no loss. None if they do not tell."""
    words = takewhile(lambda word: word not in _PREPOSITIONS, _words(metric))
    telling = [w for w in words if _of_word(w) or not _QUALIFIER.fullmatch(w)]
    return by_any_word(metric) if telling and _of_word(telling[-1]) else None


def is_of_test_data(metric: str) -> bool:
    """As `test/acc`, `accTest` and `testloss` are, and `latest_loss` is not."""
    words = _words(re.sub(r"(?i)unit[\W_]?test", "", metric))
    found = (re.fullmatch(r"(.*?)(?:test|tst$)(?:ing|set|data)?\d*(.*)", word) for word in words)
    return any(
        (not before or _of_word(before) or re.fullmatch(f"{_SPLIT}|final", before))
        and (_of_word(after) or (after != "s" and _QUALIFIER.fullmatch(after)))
        for before, after in (match.groups() for match in found if match)
    )


def by_any_word(metric: str) -> Direction | None:
    if re.search(r"^-|(^|[\W_])1 ?-", metric):  # Such as 1-auc.
        return None
    words = [word for word in _words(metric) if not re.fullmatch(_SPLIT, word)]
    if words[:1] in (["neg"], ["negative"]):
        # `neg_recall` is as likely to be about the negative class.
        if any(re.fullmatch(_LIKELIHOODS, word) for word in words):
            return "min"
        return "max" if _of_words(words[1:]) == "min" else None
    return _of_words(words)


def _of_words(words: list[str]) -> Direction | None:
    if any(map(_DERIVED.fullmatch, words)):
        return None
    found = [(word, direction) for word in words if (direction := _of_word(word))]
    # In `dice_loss`, the last word says what it is.
    if found and re.fullmatch(_LOSSES, found[-1][0]):
        return "min"
    directions = {direction for _, direction in found}
    return directions.pop() if len(directions) == 1 else None


def _of_word(word: str) -> Direction | None:
    for form in (word, *re.findall("[a-z]+", word)):
        if _LOWER.fullmatch(form):
            return "min"
        if _HIGHER.fullmatch(form):
            return "max"
    return None


def _words(metric: str) -> list[str]:
    """`valLoss` has two words, but `mIoU` has one."""
    words: list[str] = []
    for part in re.findall(r"[^\W_]+", metric):
        whole = _of_word(part.lower())
        words += [part] if whole else re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).split()
    spaced = " ".join(words).lower()
    return _COMPOUNDS.sub(lambda compound: compound[0].replace(" ", ""), spaced).split()
