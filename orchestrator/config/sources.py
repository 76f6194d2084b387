"""Where Hydra looks for YAML: the user's folders first, then the built-in ones."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf

from orchestrator.config.yaml_files import read_yaml
from orchestrator.errors import BadInput
from orchestrator.trees import TARGET

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has conf/ and experiments/ inside the package; a checkout has them beside it.
_BUILT_IN = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
_PACKAGE_LINE = re.compile(r"\A(?:[ \t]*(?:#.*|---)?\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


class FolderSource(ConfigSource):
    """A folder of YAML files, in which experiments always apply to the top level."""

    @staticmethod
    def scheme() -> str:
        return "orchestrator"

    def locate(self, config_path: str) -> Path:
        path = Path(self.path, config_path)
        other = path.with_suffix(".yml") if path.suffix == ".yaml" else path
        return other if other.is_file() and not path.exists() else path

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.locate(self._normalize_file_name(config_path))
        text, config = read_yaml(path)
        # Hydra would take any comment that begins with @ for a directive.
        directive = _PACKAGE_LINE.search(text)
        header = {"package": directive[1] if directive else None}
        if config_path.startswith(("exp/", "builtin/")):
            header["package"] = header["package"] or "_global_"
            _inherit_shadowed(config, path.stem)
        elif not directive and _is_written_from_the_top(config, config_path.partition("/")[0]):
            header["package"] = "_global_"
        return ConfigResult(self.provider, str(path), config, header)

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return self.locate(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.locate(self._normalize_file_name(config_path)).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: list[str] = []
        for path in self.locate(config_path).glob("[!.]*"):
            self._list_add_result(
                names, str(Path(config_path, path.name)), path.name, results_filter
            )
        return sorted(set(names))


class BuiltInSource(FolderSource):
    """conf/, with experiments/ as the group `exp`. As `builtin`, no user's file hides it."""

    @staticmethod
    def scheme() -> str:
        return "orchestrator-builtin"

    def locate(self, config_path: str) -> Path:
        group, _, rest = config_path.partition("/")
        if group in ("exp", "builtin"):
            return _BUILT_IN / "experiments" / rest
        return _BUILT_IN / "conf" / config_path


def _is_written_from_the_top(config: DictConfig, group: str) -> bool:
    """Such as a data/NAME.yaml that begins with `data:`, and lacks `# @package _global_`."""
    content = OmegaConf.to_container(config)
    assert isinstance(content, dict)
    return isinstance(content.get(group), dict) and TARGET not in content


def _inherit_shadowed(config: DictConfig, name: str) -> None:
    """An experiment that lists its own name inherits the built-in one that it hides."""
    defaults = config.get("defaults") or []
    for index in range(len(defaults)):
        if defaults[index] in (name, f"/exp/{name}"):
            defaults[index] = f"/builtin/{name}"


def users_file(config_dirs: Sequence[Path], name: str) -> Path | None:
    """The file of the user's own that hides a built-in one."""
    files = (folder / f"{name}{suffix}" for folder in config_dirs for suffix in (".yaml", ".yml"))
    return next(filter(Path.is_file, files), None)


def config_loader(config_dirs: Sequence[Path]) -> ConfigLoaderImpl:
    """A loader of our own, which leaves the GlobalHydra of a calling application alone."""
    if not version.base_at_least("1.2"):
        version.setbase("1.3")
    setup_globals()
    Plugins.instance()
    SourcesRegistry.instance().register(FolderSource)
    SourcesRegistry.instance().register(BuiltInSource)
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    for folder in config_dirs:
        if not folder.is_dir():
            raise BadInput(f"--config-dir: {folder} is not a folder.")
        search_path.append("user", f"{FolderSource.scheme()}://{folder.resolve()}")
    search_path.append("orchestrator", f"{BuiltInSource.scheme()}://conf")
    search_path.append("schema", "structured://")
    return ConfigLoaderImpl(search_path)
