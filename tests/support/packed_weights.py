"""Random packed weights, with values that are computed from their plain codes."""

import torch

from baton.kernels.packed_types import CodeType, PackedSpec, PackedWeight, PlainRows
from baton.kernels.packed_weight import write_rows

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

# The code type, the group size, and the options of a `PackedSpec`.
FORMATS = {
    "int4": (CodeType.INT4, 128, {}),
    "int4-zeros": (CodeType.INT4, 32, {"has_zero_points": True}),
    "int4-order": (CodeType.INT4, 64, {"has_zero_points": True, "has_activation_order": True}),
    "int8-channel": (CodeType.INT8, None, {}),
    "int8-zeros": (CodeType.INT8, 256, {"has_zero_points": True}),
    "mxfp4": (CodeType.FP4, 32, {}),
    "nvfp4": (CodeType.FP4, 16, {}),
}


def spec_of(name, outputs, full_inputs, inputs=None):
    code_type, group_size, options = FORMATS[name]
    inputs = inputs or range(full_inputs)
    return PackedSpec(code_type, group_size, outputs, inputs, full_inputs, **options)


def empty_weight(spec, dtype, device="cpu", stack=(), has_gpu_layout=False):
    """Returns a weight in which every bit is set, which is NaN in each float type."""
    tensors = {
        name: torch.empty(shape, dtype=own or dtype, device=device)
        for name, (shape, own) in spec.tensor_layouts(*stack).items()
    }
    for tensor in tensors.values():
        tensor.view(torch.uint8).fill_(255)
    weight = PackedWeight.of(spec, tensors)
    return weight._replace(has_gpu_layout=True) if has_gpu_layout else weight


def random_weight(spec, dtype, device="cpu", experts=None, has_gpu_layout=False):
    """Returns a weight and its values [(experts,) outputs, inputs], in float64 on the CPU.

    Each matrix is written as two merged projections, which have different global scales.
    """
    weight = empty_weight(spec, dtype, device, (experts,) if experts else (), has_gpu_layout)
    if not experts:
        return weight, _fill(weight, dtype)
    return weight, torch.stack([_fill(weight.of_expert(each), dtype) for each in range(experts)])


def _fill(weight, dtype):
    spec, values = weight.spec, []
    groups = torch.arange(spec.full_inputs) // (spec.group_size or spec.full_inputs)
    if spec.has_activation_order:
        groups = groups[torch.randperm(spec.full_inputs)]
    count, groups = int(groups.max()) + 1, groups[spec.inputs.start : spec.inputs.stop]
    levels, size = 2**spec.code_type.bits, spec.full_inputs**-0.5
    for first, rows in (0, spec.outputs // 2), (spec.outputs // 2, (spec.outputs + 1) // 2):
        codes = torch.randint(levels, (rows, len(spec.inputs)), dtype=torch.uint8)
        zero_points, global_scale = torch.full((rows, count), levels // 2), 1.0
        if spec.has_zero_points:
            zero_points = torch.randint(levels + 1, (rows, count))
        if spec.code_type is not CodeType.FP4:
            scales = (torch.randn(rows, count) * size * 3 / levels).to(dtype)
            elements = codes.double() - zero_points[:, groups]
        else:
            elements = torch.tensor(E2M1 + [-each for each in E2M1]).double()[codes.long()]
            if spec.group_size == 32:
                scales = torch.randint(-7, -3, (rows, count)).exp2()
            else:
                scales = torch.randint(127, (rows, count)).byte().view(torch.float8_e4m3fn)
                global_scale = size / (300 if first else 500)
        plain = PlainRows(codes, scales, zero_points, global_scale, groups)
        write_rows(weight, first, plain)
        values.append(elements * scales.double()[:, groups] * global_scale)
    return torch.cat(values)
