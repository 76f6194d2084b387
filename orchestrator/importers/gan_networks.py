"""A Progressive GAN's generator and discriminator as specs, at one level of detail.

Stages that this level does not use are left out. Between two levels, a branch blends them.
"""

import math
from typing import Any

from orchestrator.importers.gan_weights import Weights, side
from orchestrator.importers.imported import Model
from orchestrator.nets.shapes import Shape
from orchestrator.surgery.specs import Part, chain, container, layer

_LEAKY = layer("leakyrelu", slope=0.2)


def _blend(fine: list[Part], coarse: list[Part], fade: float) -> list[Part]:
    branches = [[*fine, layer("scale", factor=1 - fade)], [*coarse, layer("scale", factor=fade)]]
    return [container("branch", list(map(chain, branches))), layer("addtable")]


def _level(weights: Weights, lod: float) -> tuple[int, float]:
    """The finest level in use, and the share that the next coarser one has."""
    lod = min(max(lod, 0), weights.stages - 2)
    return math.floor(lod), lod % 1


def generator(weights: Weights, options: dict[str, Any], lod: float) -> Model:
    norm = layer("pixelnorm", eps=options["pixelnorm_epsilon"])
    after = [_LEAKY if options["use_leakyrelu"] else layer("relu")]
    after += [norm] * bool(options["use_pixelnorm"])
    up = layer("usample", factor=2)

    def block(level: int) -> list[Part]:
        first, second = (weights.part(f"{side(weights.stages - level)}/Conv{n}") for n in "01")
        return [up, first, *after, second, *after]

    dense, labels = weights.part("4x4/Dense"), int(options["label_size"])
    inputs = dense.weights["weight"].shape[1]
    shape: Shape = [(inputs - labels,), (labels,)] if labels else (inputs,)
    parts = [layer("join", dim=2)] * bool(labels) + [norm] * bool(options["normalize_latents"])
    parts += [dense, layer("reshape", wo=4), *after, weights.part("4x4/Conv"), *after]
    finest, fade = _level(weights, lod)
    to_rgb = weights.part(f"ToRGB_lod{finest}")
    for level in reversed(range(finest + bool(fade), weights.stages - 2)):
        parts += block(level)
    if fade:
        coarse = weights.part(f"ToRGB_lod{finest + 1}")
        parts += _blend([*block(finest), to_rgb], [coarse, up], fade)
    else:
        parts.append(to_rgb)
    return Model(chain(parts + [layer("usample", factor=2**finest)] * bool(finest)), shape)


def discriminator(weights: Weights, group: int | None, lod: float) -> Model:
    """`group` is the size of the groups for minibatch statistics; None is the whole batch."""
    down = layer("avgp", kw=2)

    def block(level: int) -> list[Part]:
        name = side(weights.stages - level)
        first = [weights.part(f"{name}/Conv0"), _LEAKY]
        if f"{name}/Conv1_down" in weights.layers:
            return [*first, weights.part(f"{name}/Conv1_down"), down, _LEAKY]
        return [*first, weights.part(f"{name}/Conv1"), _LEAKY, down]

    def from_rgb(level: int) -> list[Part]:
        return [weights.part(f"FromRGB_lod{level}"), _LEAKY]

    finest, fade = _level(weights, lod)
    parts = [layer("avgp", kw=2**finest)] * bool(finest)
    if fade:
        parts += _blend(from_rgb(finest) + block(finest), [down, *from_rgb(finest + 1)], fade)
    else:
        parts += from_rgb(finest)
    for level in range(finest + bool(fade), weights.stages - 2):
        parts += block(level)
    if group is None or group > 1:
        parts.append(layer("minibatch_stddev", group=group))
    parts += [weights.part("4x4/Conv"), _LEAKY, layer("flatten")]
    parts += [weights.part("4x4/Dense0"), _LEAKY, weights.part("4x4/Dense1")]
    channels = weights.layers["FromRGB_lod0"][0].shape[1]
    return Model(chain(parts), (channels, 2**weights.stages, 2**weights.stages))
