"""What differs in the copies of a module that `nn.DataParallel` makes."""

import torch
from torch import nn


def weight_dtype(module: nn.Module) -> torch.dtype | None:
    """That of its first floating-point parameter. A replica lists none, and keeps their copies elsewhere."""
    for part in module.modules():
        for weight in vars(part).get("_former_parameters", {}).values() or part.parameters(recurse=False):
            if weight.is_floating_point():
                return weight.dtype
    return None
