"""PyTorch's optimisers, without the wrappers that prepare them for `torch.compile`.

Those import the compiler, which takes about as long as `import torch` does.
"""

from inspect import unwrap

import torch


class SGD(torch.optim.SGD):
    add_param_group = unwrap(torch.optim.SGD.add_param_group)
    step = torch.no_grad()(unwrap(torch.optim.SGD.step))


class AdamW(torch.optim.AdamW):
    add_param_group = unwrap(torch.optim.AdamW.add_param_group)
    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))
