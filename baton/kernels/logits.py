"""Scales and soft-caps the output of the LM head."""

from torch import Tensor

from baton.kernels.reference import upcast, uses_reference


def scale_logits(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Replaces x with x * scale, or with softcap * tanh(x * scale / softcap), in place.

    With a cap, an infinite logit becomes NaN, so that sampling still reports the overflow.
    """
    if logits.is_cuda and not uses_reference():
        from baton.kernels.cuda import logits as kernel

        return kernel.scale_logits(logits, scale, softcap)
    return scale_logits_reference(logits, scale, softcap)


def scale_logits_reference(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    x = upcast(logits) * scale
    return logits.copy_((x / softcap).tanh() * softcap + x * 0 if softcap else x)
