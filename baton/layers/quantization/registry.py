"""Selects the `QuantMethod` for a layer, from the checkpoint's quantization scheme."""

from collections.abc import Callable, Sequence

from baton.checkpoint.quantization import Fp8Scheme, QuantScheme
from baton.layers.quantization.base import QuantMethod
from baton.layers.quantization.fp8 import Fp8Method
from baton.layers.quantization.unquantized import UNQUANTIZED

# Each is called with the scheme, and the names that the layer's modules have in the checkpoint.
QUANT_METHODS: dict[type[QuantScheme], Callable[..., QuantMethod]] = {Fp8Scheme: Fp8Method}


def select_quant_method(scheme: QuantScheme, modules: Sequence[str]) -> QuantMethod:
    """Returns the method for a layer that merges these modules of the checkpoint.

    The layer stays unquantized if the scheme leaves out any of them.
    """
    if not all(map(scheme.covers, modules)):
        return UNQUANTIZED
    return QUANT_METHODS[type(scheme)](scheme, modules)
