"""Makes tensors for bookkeeping, which stay on the CPU whatever PyTorch's default device is."""

from functools import partial

import torch

host_range = partial(torch.arange, device="cpu")
host_tensor = partial(torch.tensor, device="cpu")
