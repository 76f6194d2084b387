"""MNIST and Fashion-MNIST, as IDX files that may be gzipped."""

import math
import struct
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.cache import Decoded
from orchestrator.data.dataset import DATASETS
from orchestrator.data.images.published import PublishedData
from orchestrator.data.limits import require_unpackable
from orchestrator.data.plain_text import UNPACKING_ERRORS, open_unpacked
from orchestrator.errors import BadInput

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def _gzipped(*sha256: str) -> dict[str, str]:
    return {f"{name}.gz": digest for name, digest in zip(_FILES, sha256, strict=True)}


@DATASETS.register("mnist")
class Mnist(PublishedData):
    FILES = _gzipped(
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    )
    MIRRORS: ClassVar[tuple[str, ...]] = (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    )
    CLASSES: ClassVar[str] = "0,1,2,3,4,5,6,7,8,9"

    def locate(self, place: Path) -> list[Path] | None:
        root = place.parent if place.is_file() else place
        torchvision = "MNIST" if self.name == "mnist" else "FashionMNIST"
        for folder in (root, root / "raw", root / torchvision / "raw"):
            found = {name: path for name in _FILES if (path := _find(folder, name))}
            if found:
                if missing := [name for name in _FILES if name not in found]:
                    raise BadInput(f"{folder} lacks {', '.join(missing)} (gzipped or not).")
                return list(found.values())
        return None

    def read(self, files: list[Path]) -> Decoded:
        arrays: dict[str, NDArray[np.generic]] = {}
        for split, (image_file, label_file) in {"train": files[:2], "test": files[2:]}.items():
            images, labels = _read_idx(image_file, 3), _read_idx(label_file, 1)
            if len(images) != len(labels):
                raise BadInput(
                    f"{image_file} has {len(images):,} images, but {label_file} has "
                    f"{len(labels):,} labels."
                )
            if labels.max() > 9:
                raise BadInput(
                    f"{label_file} has the label {labels.max()}; {self.name} has 0 to 9."
                )
            arrays |= {f"{split}_x": images[..., None], f"{split}_y": labels.astype(np.int64)}
        if arrays["train_x"].shape[1:] != arrays["test_x"].shape[1:]:
            raise BadInput(f"{files[0]} and {files[2]} hold images of different sizes.")
        return Decoded(arrays, {"classes": self.CLASSES.split(",")})


@DATASETS.register("fashion_mnist")
class FashionMnist(Mnist):
    FILES = _gzipped(
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    )
    MIRRORS = (
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    )
    CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


def _find(folder: Path, name: str) -> Path | None:
    spellings = (n + end for n in (name, name.replace("-idx", ".idx")) for end in ("", ".gz"))
    return next((folder / n for n in spellings if (folder / n).is_file()), None)


def _read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    try:
        with open_unpacked(path) as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            size = math.prod(shape)
            if magic != 0x0800 + rank or size == 0:
                raise BadInput(f"{path} is no IDX file of bytes with {rank} dimension(s).")
            require_unpackable(size, path, "Its header is corrupt. Get it again.")
            # In pieces, since one read would reserve all that a corrupt header promises.
            content = bytearray()
            while len(content) <= size and (piece := file.read(1 << 24)):
                content += piece
    except (struct.error, OSError, *UNPACKING_ERRORS) as error:
        raise BadInput(f"{path} is cut or corrupt ({error}). Get it again.") from None
    if len(content) != size:
        raise BadInput(f"{path} is cut or corrupt: its header promises {size:,} bytes of data.")
    return np.frombuffer(content, np.uint8).reshape(shape)
