"""Small Progressive GANs of both eras: their pickles, and their arithmetic in NumPy.

Each computes as its era did, with every stage and blend in place and weights as they are stored.
"""

import pickle
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
from scipy import signal

STAGES, CHANNELS, LATENT = 4, 3, 5
WIDTH = [7, 6, 4, 3]


def up(x):
    return x.repeat(2, 2).repeat(2, 3)


def down(x):
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).mean((3, 5))


def slide(operation, x, kernels, mode):
    """`kernels` is out, in, height, width."""
    return np.array(
        [[sum(map(partial(operation, mode=mode), one, ks)) for ks in kernels] for one in x]
    )


class Reference:
    """A variable is made when the arithmetic first asks for it."""

    def __init__(self, lod, seed, **options):
        self.lod, self.options, self.rng = lod, options, np.random.default_rng(seed)
        self.variables = {}

    def variable(self, name, *shape):
        spread = 1 if self.options.get("use_wscale", True) else 0.25
        fresh = np.array(self.rng.normal(0, spread, shape), np.float32)
        return self.variables.setdefault(name, fresh).astype(np.float64)

    def biased(self, name, x):
        return x + self.variable(f"{name}/bias", x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))

    def act(self, x):
        return np.maximum(x, 0.2 * x * self.options.get("use_leakyrelu", True))

    def norm(self, x, option="use_pixelnorm"):
        eps = self.options.get("pixelnorm_epsilon", 1e-8)
        return (
            x / np.sqrt((x**2).mean(1, keepdims=True) + eps) if self.options.get(option, 1) else x
        )

    def blend(self, fine, coarse, stage):
        share = np.clip(self.lod - (STAGES - stage), 0, 1)
        return (1 - share) * fine + share * coarse

    def up_conv(self, name, x, width):
        return self.conv(name, up(x), width)

    def conv_down(self, name, x, width):
        return down(self.act(self.conv(name, x, width)))

    def generate(self, latent):
        x = self.norm(self.act(self.first(self.norm(latent, "normalize_latents"))))
        x = self.norm(self.act(self.conv("4x4/Conv", x, WIDTH[1])))
        features = {2: x}
        for stage in range(3, STAGES + 1):
            name, width = f"{2**stage}x{2**stage}", WIDTH[stage - 1]
            x = self.norm(self.act(self.up_conv(f"{name}/Conv0", x, width)))
            x = features[stage] = self.norm(self.act(self.conv(f"{name}/Conv1", x, width)))
        images = {
            stage: self.pointwise(f"ToRGB_lod{STAGES - stage}", features[stage], CHANNELS, 1)
            for stage in reversed(features)
        }
        image = images[2]
        for stage in range(3, STAGES + 1):
            image = self.blend(images[stage], up(image), stage)
        return image

    def discriminate(self, image):
        x = self.act(self.pointwise("FromRGB_lod0", image, WIDTH[STAGES - 1], 2**0.5))
        for stage in range(STAGES, 2, -1):
            name, width = f"{2**stage}x{2**stage}", WIDTH[stage - 2]
            x = self.act(self.conv(f"{name}/Conv0", x, WIDTH[stage - 1]))
            x, image = self.conv_down(f"{name}/Conv1", x, width), down(image)
            y = self.act(self.pointwise(f"FromRGB_lod{STAGES - stage + 1}", image, width, 2**0.5))
            x = self.blend(x, y, stage)
        if groups := self.group_count(len(x)):
            spread = [np.sqrt(x[i % groups :: groups].var(0) + 1e-8).mean() for i in range(len(x))]
            x = np.concatenate([x, np.ones_like(x[:, :1]) * np.reshape(spread, (-1, 1, 1, 1))], 1)
        return self.last(self.act(self.conv("4x4/Conv", x, WIDTH[1])))


class TensorFlow(Reference):
    MODULE, PROTOCOL = "tfutil", 4

    def weight(self, name, shape, gain=2**0.5, fan_in=None):
        scale = gain / np.sqrt(fan_in or np.prod(shape[:-1]))
        return self.variable(f"{name}/weight", *shape) * (
            scale if self.options.get("use_wscale", True) else 1
        )

    def conv(self, name, x, width, k=3, gain=2**0.5):
        kernels = self.weight(name, (k, k, x.shape[1], width), gain).transpose(3, 2, 0, 1)
        return self.biased(name, slide(signal.correlate2d, x, kernels, "same"))

    def pointwise(self, name, x, width, gain):
        return self.conv(name, x, width, 1, gain)

    @staticmethod
    def summed(w):
        w = np.pad(w, [(1, 1), (1, 1), (0, 0), (0, 0)])
        return w[1:, 1:] + w[:-1, 1:] + w[1:, :-1] + w[:-1, :-1]

    def up_conv(self, name, x, width):
        if not self.options.get("fused_scale", True):
            return super().up_conv(name, x, width)
        n, c, h, w = x.shape
        kernel = self.summed(self.weight(f"{name}_up", (3, 3, width, c), fan_in=9 * c))
        canvas = np.zeros((n, width, 2 * h + 2, 2 * w + 2))
        for i, j in np.ndindex(h, w):
            stamp = np.einsum("nc,yxoc->noyx", x[:, :, i, j], kernel)
            canvas[:, :, 2 * i : 2 * i + 4, 2 * j : 2 * j + 4] += stamp
        return self.biased(f"{name}_up", canvas[:, :, 1:-1, 1:-1])

    def conv_down(self, name, x, width):
        if not self.options.get("fused_scale", True):
            return super().conv_down(name, x, width)
        kernel = self.summed(self.weight(f"{name}_down", (3, 3, x.shape[1], width))) / 4
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        y = slide(signal.correlate2d, padded, kernel.transpose(3, 2, 0, 1), "valid")
        return self.act(self.biased(f"{name}_down", y[:, :, ::2, ::2]))

    def first(self, z):
        x = z @ self.weight("4x4/Dense", (z.shape[1], 16 * WIDTH[1]), 2**0.5 / 4)
        return self.biased("4x4/Dense", x.reshape(-1, WIDTH[1], 4, 4))

    def group_count(self, examples):
        size = self.options.get("mbstd_group_size", 4)
        return examples // min(size, examples) if size > 1 else 0

    def last(self, x):
        x = x.reshape(len(x), -1) @ self.weight("4x4/Dense0", (16 * WIDTH[1], WIDTH[0]))
        shape = (WIDTH[0], 1 + self.options.get("label_size", 0))
        x = self.act(self.biased("4x4/Dense0", x)) @ self.weight("4x4/Dense1", shape, 1)
        return self.biased("4x4/Dense1", x)

    def state(self, function):
        return {
            "version": 2,
            "name": function[0],
            "static_kwargs": {"num_channels": CHANNELS, "resolution": 2**STAGES, **self.options},
            "build_func_name": function,
            "variables": [("lod", np.float32(self.lod)), *self.variables.items()],
        }


class Theano(Reference):
    MODULE, PROTOCOL = "network", 2

    def weight(self, name, *shape):
        weight = self.variable(f"{name}/W", *shape)
        if not self.options.get("use_wscale", True):
            return weight
        scale = np.array(self.rng.uniform(0.1, 0.4), np.float32)
        return weight * self.variables.setdefault(f"{name}/scale", scale)

    def conv(self, name, x, width, k=3, mode="same"):
        kernels = self.weight(name, width, x.shape[1], k, k)
        return self.biased(name, slide(signal.convolve2d, x, kernels, mode))

    def pointwise(self, name, x, width, gain):
        return self.biased(
            name, np.einsum("nchw,co->nohw", x, self.weight(name, x.shape[1], width))
        )

    def first(self, z):
        return self.conv("first", z[:, :, None, None], WIDTH[1], 4, "full")

    def group_count(self, examples):
        return 1 if self.options.get("mbstat_avg", "all") else 0

    def last(self, x):
        x = self.act(self.conv("Dense0", x, WIDTH[0], 4, "valid"))
        return self.pointwise("Dense1", x, 1, 1)[:, :, 0, 0]

    def state(self, function):
        return {
            "build_func_spec": {"func": function, "resolution": 2**STAGES, **self.options},
            "param_values": list(self.variables.values()),
            "toplevel_params": {"cur_lod": np.array(self.lod, np.float32)},
        }


def pickled(era, states):
    """The source code that each state carries would leave a file behind, if it ran."""
    kind = type("Network", (), {"__module__": era.MODULE})
    networks = tuple(kind() for _ in states)
    for network, state in zip(networks, states, strict=True):
        vars(network).update(state, build_module_src="open('executed', 'w')")
    with mock.patch.dict(sys.modules, {era.MODULE: SimpleNamespace(Network=kind)}):
        return pickle.dumps(networks, era.PROTOCOL)
