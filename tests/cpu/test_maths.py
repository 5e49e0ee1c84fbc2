import math

import pytest
import torch

import gatework as gw

FUNCTIONS = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "log": torch.log,
    "softplus": lambda v: v.clamp(min=0) + (-v.abs()).exp().log1p(),
}
WIDTH = 16


def compiled(x):
    cell = gw.cell(lambda p, x: gw.concat(*(getattr(gw, name)(x) for name in FUNCTIONS)))
    y = gw.nn.Recurrent(cell, WIDTH, WIDTH)(x.view(1, -1, WIDTH))[0]
    return dict(zip(FUNCTIONS, (part.flatten() for part in y.chunk(len(FUNCTIONS), -1)), strict=True))


@pytest.mark.usefixtures("each_vector_width")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_relative_error_near_zero_and_far_from_it_and_special_values(dtype, tolerance):
    small = torch.logspace(-30, 1.9, 40_000, dtype=dtype)
    x = torch.cat([small, -small, torch.linspace(-20, 20, 160_000, dtype=dtype)])
    for name, found in compiled(x).items():
        expected = FUNCTIONS[name](x.double())
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=0, equal_nan=True, msg=name)

    special = torch.tensor([math.nan, math.inf, -math.inf, 0, 1e4, -1e4, 3e38, -3e38] * 2, dtype=dtype)
    for name, found in compiled(special).items():
        expected = FUNCTIONS[name](special)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=2e-38, equal_nan=True, msg=name)


def test_denormals_are_flushed_inside_a_kernel_and_only_there():
    layer, tiny = gw.nn.Recurrent(gw.cell(lambda p, x: x * 0.001), 1, 1), torch.full((1, 1, 1), 1e-37)
    assert layer(tiny)[0].item() == 0
    assert (tiny * 0.001).item() > 0
