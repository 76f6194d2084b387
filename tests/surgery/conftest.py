import pytest

from orchestrator.nets.shapes import shape_to_json
from orchestrator.store.checkpoints import Checkpoint, Manifest
from tests.nets.specs import as_if_trained, build


@pytest.fixture
def stored(tmp_path):
    """Saves a spec with random weights as a checkpoint, and returns its module."""

    def store(layers, shape, name="source", edit=lambda module: None):
        module = as_if_trained(build(layers, shape, 5).module).requires_grad_(False)
        edit(module)
        data = {"input_shape": shape_to_json(shape)}
        manifest = Manifest(config={"model": {"layers": layers}}, data=data, auto_size=5)
        Checkpoint.save(tmp_path / name, manifest, module.state_dict())
        return module

    return store
