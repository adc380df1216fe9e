"""What SyncBatchNorm's processes send to one another."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling


class Exchange:
    """The two collectives. Each maps this process's float64 vector to the whole batch's."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def moments(self, local: Tensor) -> Tensor:
        """[mean by channel, sum of squared deviations by channel, values per channel]"""
        rows = [torch.empty_like(local) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(rows, local, self.group)
        channels = len(local) // 2
        means, squares, counts = torch.stack(rows).split([channels, channels, 1], dim=1)
        count = counts.sum(0)
        if local.is_cpu and not is_compiling() and count == 1:  # reading the count would stall a GPU
            raise ValueError("Expected more than 1 value per channel when training, got 1 over all processes")
        mean = (means * counts).sum(0) / count.clamp(min=1)
        return torch.cat([mean, (squares + counts * (means - mean).square()).sum(0), count])

    def sums(self, local: Tensor) -> Tensor:
        """[sum(dy) by channel, sum(dy * (x - mean)) by channel, values per channel]. It overwrites `local`."""
        dist.all_reduce(local, group=self.group)
        return local
