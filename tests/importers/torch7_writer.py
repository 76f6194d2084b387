"""Writes values as Torch7's `torch.save` does, and makes modules to write."""

import struct
from dataclasses import dataclass

import numpy as np

rng = np.random.default_rng(0)


@dataclass(eq=False)
class Object:
    name: str
    fields: object
    version: int | None = 1
    # Written before the fields, as DataParallelTable writes its GPUs.
    preamble: object = None


@dataclass(eq=False)
class Storage:
    values: np.ndarray


@dataclass(eq=False)
class View:
    storage: Storage
    sizes: tuple
    strides: tuple
    offset: int = 0


class Function:
    pass


class Writer:
    def __init__(self, text, long, cuda):
        self.text, self.long, self.cuda = text, long, cuda
        self.out, self.seen = bytearray(), {}

    def numbers(self, code, *values):
        if not self.text:
            self.out += struct.pack(f"<{len(values)}{code}", *values)
        elif values:
            self.out += " ".join(map(repr, values)).encode() + b"\n"

    def string(self, text):
        self.numbers("i", len(text.encode()))
        self.out += text.encode() + b"\n" * (self.text and bool(text))

    def is_new(self, tag, value):
        new = id(value) not in self.seen
        self.numbers("i", tag)
        self.numbers("i", self.seen.setdefault(id(value), (len(self.seen) + 1, value))[0])
        return new

    def header(self, name, version=1):
        for text in [f"V {version}"] * bool(version) + [name]:
            self.string(text)

    def array_class(self, values, kind):
        element = {"f": "Cuda" if self.cuda else "Float", "d": "Double", "l": "Long"}
        self.header(f"torch.{element[values.dtype.char]}{kind}")

    def write(self, value):
        if value is None:
            self.numbers("i", 0)
        elif isinstance(value, bool | int | float):
            self.numbers("i", 5 if isinstance(value, bool) else 1)
            self.numbers(*(("i", int(value)) if isinstance(value, bool) else ("d", float(value))))
        elif isinstance(value, str):
            self.numbers("i", 2)
            self.string(value)
        elif isinstance(value, Function):
            if self.is_new(8, value):
                self.string("\x1bLJ\n\0os.exit()")
                self.write([{"name": "upvalue", "value": 1}])
        elif isinstance(value, list | dict):
            if self.is_new(3, value):
                self.numbers("i", len(value))
                pairs = value.items() if isinstance(value, dict) else enumerate(value, 1)
                for key, item in reversed(list(pairs)):
                    self.write(key)
                    self.write(item)
        elif self.is_new(4, value):
            self.body(value)

    def body(self, value):
        if isinstance(value, np.ndarray):
            flat = value.copy()
            strides = tuple(step // flat.itemsize for step in flat.strides)
            value = View(Storage(flat.ravel()), flat.shape, strides)
        if isinstance(value, View):
            self.array_class(value.storage.values, "Tensor")
            self.numbers("i", len(value.sizes))
            for longs in (value.sizes, value.strides, [value.offset + 1]):
                self.numbers(self.long, *longs)
            self.write(value.storage)
        elif isinstance(value, Storage):
            self.array_class(value.values, "Storage")
            self.numbers(self.long, len(value.values))
            self.numbers(value.values.dtype.char.replace("l", self.long), *value.values.tolist())
        else:
            self.header(value.name, value.version)
            for payload in [value.preamble] * bool(value.preamble) + [value.fields]:
                self.write(payload)


def dumps(value, text=False, long="q", cuda=False):
    writer = Writer(text, long, cuda)
    writer.write(value)
    return bytes(writer.out)


def random(*shape):
    return rng.normal(size=shape).astype(np.float32)


def sizes(*values):
    return Storage(np.array(values))


def nn(name, *modules, **fields):
    name = name if "." in name else f"nn.{name}"
    return Object(name, fields | ({"modules": list(modules)} if modules else {}))


def linear(inputs, outputs, **fields):
    return nn("Linear", **{"weight": random(outputs, inputs), "bias": random(outputs)} | fields)


def conv(name, weight, planes, **fields):
    window = {"kH": weight.shape[-2], "kW": weight.shape[-1], "bias": random(planes[1])}
    return nn(name, weight=weight, nInputPlane=planes[0], nOutputPlane=planes[1], **window | fields)
