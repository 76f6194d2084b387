"""With this folder on PYTHONPATH, each process that looks for a GPU finds the simulated one."""

import sys
from importlib.machinery import PathFinder


class _InstallAfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "orchestrator.training.gpus":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.second_device.device import install

            install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _InstallAfterImport)
