"""The usual `model` section: a list of layers, or a module of the user's own."""

from orchestrator.config.model import ModelSection
from orchestrator.config.run import RunConfig
from orchestrator.data.dataset import DataInfo
from orchestrator.data.own import AsGiven
from orchestrator.errors import BadInput
from orchestrator.nets.network import ModelConfig, Network
from orchestrator.nets.own import OwnModel
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.trainables.builtin.reloading import require_fit
from orchestrator.usercode.importing import in_code_directory


class LayersSection(ModelConfig, ModelSection):
    def network_to_run(self, run: RunConfig, info: DataInfo, start: Checkpoint | None) -> Network:
        network = self._fed(info).build(info.shape, run.task.auto_size(info))
        try:
            run.task.check_output(network.output_shape, info)
        except BadInput as error:
            weighted = [row for row in network.rows if row.parameters]
            if run.reload and not run.eval_only and weighted and weighted[-1].type == "fc":
                advice = f"For a new last layer, add {weighted[-1].path}.nop=auto."
                raise BadInput(f"{error} {advice}") from None
            raise
        return network

    def stored_network(self, info: DataInfo, checkpoint: Checkpoint) -> Network:
        with in_code_directory():
            network = self._fed(info).build(info.shape, checkpoint.manifest.auto_size)
        network.module.load_state_dict(require_fit(network.module, checkpoint))
        return network

    def _fed(self, info: DataInfo) -> ModelConfig:
        """The user's model takes its inputs as the user's Dataset names them."""
        own, inputs = self.layers[0], info.preprocessing
        if isinstance(own, OwnModel) and isinstance(inputs, AsGiven):
            fed = own.model_copy(update={"feed": inputs.feed})
            return self.model_copy(update={"layers": [fed]})
        return self
