"""How much each swept key matters."""

from collections.abc import Sequence

import numpy as np

from orchestrator.config.space import Dimension
from orchestrator.sweeps.ranking import Standing

FEWEST_CONFIGURATIONS = 6


def parameter_importance(
    standings: Sequence[Standing], dimensions: Sequence[Dimension]
) -> dict[str, float]:
    """Shares that sum to 1, largest first; empty with too few results or just one key.

    A random forest predicts each configuration's rank, so one that blew up counts as the worst
    and no more.
    """
    settled = [standing for standing in standings if standing.settled]
    if len(settled) < FEWEST_CONFIGURATIONS or len(dimensions) < 2:
        return {}
    from sklearn.ensemble import RandomForestRegressor

    def feature(dimension: Dimension, standing: Standing) -> float:
        value = standing.trials[0].params.get(dimension.key)
        if dimension.choices:
            return dimension.choices.index(value) if value in dimension.choices else -1
        return dimension.low - 1 if value is None else float(value)

    features = np.array([[feature(d, standing) for d in dimensions] for standing in settled])
    # Trees treat values closer than 1e-7 as equal, so they get each value's rank.
    features = np.column_stack([np.unique(column, return_inverse=True)[1] for column in features.T])
    ranks = [place if standing.search else len(settled) for place, standing in enumerate(settled)]
    forest = RandomForestRegressor(50, min_samples_leaf=2, random_state=0).fit(features, ranks)
    shares = zip((d.key for d in dimensions), map(float, forest.feature_importances_), strict=True)
    return (
        dict(sorted(shares, key=lambda pair: -pair[1])) if forest.feature_importances_.any() else {}
    )
