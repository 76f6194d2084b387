import numpy as np
from torch.utils.data import Dataset


class Waves(Dataset):
    """Signals in a file that is never read whole."""

    classes = ("slow", "fast")

    def __init__(self, folder, noise):
        self.signals = np.load(f"{folder}/signals.npy", mmap_mode="r")
        self.labels = np.load(f"{folder}/labels.npy")
        self.noise = noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        signal = self.signals[index]
        return signal + self.noise * np.random.randn(len(signal)), self.labels[index]
