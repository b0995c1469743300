"""Declares a layer's weights, which the loader later allocates and fills."""

import torch
from torch import nn


class FixedDtypeParameter(nn.Parameter):
    """Declares a weight that is allocated in its own dtype, whatever the model's dtype is."""


def empty_parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """Declares a weight. Without a `dtype`, it gets the model's."""
    parameter_type = FixedDtypeParameter if dtype else nn.Parameter
    return parameter_type(torch.empty(shape, dtype=dtype), requires_grad=False)
