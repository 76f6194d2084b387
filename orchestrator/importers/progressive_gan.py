"""Imports the pickles of Progressive GANs (Karras et al., 2018), from TensorFlow or Theano."""

from collections import OrderedDict
from typing import Any

from orchestrator.data.images.safe_pickle import load_plain
from orchestrator.errors import BadInput
from orchestrator.importers import gan_networks
from orchestrator.importers.gan_weights import tensorflow_weights, theano_weights
from orchestrator.importers.imported import Imported, Importer, Model, Source

_ROLES = ("generator", "discriminator", "averaged")
_GENERATORS, _DISCRIMINATORS = ("G_paper", "G_progressive_8"), ("D_paper", "D_progressive_8")
_DEFAULTS = {
    "label_size": 0,
    "use_wscale": True,
    "normalize_latents": True,
    "use_pixelnorm": True,
    "pixelnorm_epsilon": 1e-8,
    "use_leakyrelu": True,
    "mbstd_group_size": 4,
    "mbstat_func": "Tstdeps",
    "mbstat_avg": "all",
}
# The weights' names and shapes tell these, or they change nothing in evaluation.
_IGNORED = {
    *("func", "num_channels", "resolution", "latent_size", "fmap_base", "fmap_decay", "fmap_max"),
    *("fused_scale", "structure", "is_template_graph", "dtype", "use_gdrop"),
}


class _Network:
    """Stands in for the original class, which would run the source code in its state."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


_STAND_INS = {
    **{f"{module}.Network": _Network for module in ("tfutil", "network", "dnnlib.tflib.network")},
    "collections.OrderedDict": OrderedDict,
}


def _read(source: Source) -> Imported:
    networks = load_plain(source.content, source.path, _STAND_INS)
    if not isinstance(networks, tuple | list) or len(networks) != len(_ROLES):
        raise BadInput(f"{source.path} is a pickle, but not the (G, D, Gs) of a Progressive GAN.")
    models, warnings = {}, []
    for role, network in zip(_ROLES, networks, strict=True):
        try:
            found = (
                _model(network.state, source.lod) if isinstance(network, _Network) else "nothing"
            )
        except BadInput as error:
            raise BadInput(f"{source.path}, {role} network: {error}.") from None
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise BadInput(
                f"{source.path}, {role} network: its weights are not laid out as a Progressive "
                f"GAN's are ({error!r})."
            ) from None
        if isinstance(found, Model):
            models[role] = found
        else:
            warnings.append(f"The {role} network was skipped: it is built by {found}.")
    if not models:
        raise BadInput(f"{source.path} has no network that can be imported. {' '.join(warnings)}")
    order = [role for role in ("averaged", "generator", "discriminator") if role in models]
    return Imported({role: models[role] for role in order}, warnings)


def _model(state: dict[str, Any], lod: float | None) -> Model | str:
    """The network, or words for the unknown function that builds it."""
    theano = "version" not in state
    given = state["build_func_spec" if theano else "static_kwargs"]
    function = given["func"] if theano else state["build_func_name"]
    if function not in (*_GENERATORS, *_DISCRIMINATORS):
        return f"the unknown function {function!r}"
    if not theano and state["version"] != 2:
        raise BadInput(f"its version is {state['version']!r}, and only 2 is supported")
    options = _DEFAULTS | given
    _refuse_unsupported(options, theano)
    scaled, generates = bool(options["use_wscale"]), function in _GENERATORS
    weights = (
        theano_weights(state, scaled, generates) if theano else tensorflow_weights(state, scaled)
    )
    if lod is not None and not 0 <= lod <= weights.stages - 2:
        raise BadInput(f"--lod should be from 0 to {weights.stages - 2}, found {lod:g}")
    lod = weights.lod if lod is None else lod
    if generates:
        return gan_networks.generator(weights, options, lod)
    whole_batch = None if options["mbstat_avg"] else 1
    return gan_networks.discriminator(
        weights, whole_batch if theano else int(options["mbstd_group_size"]), lod
    )


def _refuse_unsupported(options: dict[str, Any], theano: bool) -> None:
    allowed: dict[str, tuple[Any, ...]] = {"mbstat_func": ("Tstdeps",), "mbstat_avg": ("all", None)}
    allowed |= {"label_size": (0,)} if theano else {}
    for name, value in options.items():
        # Any other option, such as use_batchnorm or tanh_at_end, must be off.
        supported = name in _DEFAULTS or name in _IGNORED or not value
        if not (value in allowed[name] if name in allowed else supported):
            raise BadInput(f"the option {name}={value!r} is not supported")


IMPORTER = Importer("progressive-gan", lambda head: head[:1] == b"\x80", _read)
