"""The data of a model that was imported without any. It keeps the default from stepping in."""

from orchestrator.data.dataset import DATASETS, DataConfig, DataInfo, Dataset
from orchestrator.errors import BadInput


@DATASETS.register("none")
class NoData(DataConfig):
    def load(self, fitted: DataInfo | None = None) -> Dataset:
        raise BadInput(
            "data: this model was imported without data. Name some, such as data=cifar10, or "
            "data=arrays data.path=FILE."
        )
