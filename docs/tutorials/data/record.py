from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
for split, count in (("train", 512), ("val", 128)):
    labels = rng.integers(2, size=count)
    angles = np.linspace(0, 6, 32) * (1 + labels[:, None]) + rng.uniform(0, 6, (count, 1))
    Path("recordings", split).mkdir(parents=True, exist_ok=True)
    np.save(f"recordings/{split}/signals.npy", np.sin(angles))
    np.save(f"recordings/{split}/labels.npy", labels)
