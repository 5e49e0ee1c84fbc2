import pytest
import torch

import gatework as gw


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("lead", [(), (0,), (150,), (2, 3, 4)])
def test_it_matches_a_plain_loop(lead, activation):
    torch.manual_seed(0)
    stack = gw.nn.Highway(5, 3, activation=activation, dtype=torch.float64)
    x = expected = torch.randn(*lead, 5, dtype=torch.float64, requires_grad=True)
    for layer in stack.layers:
        t = torch.sigmoid(expected @ layer.t.weight.T + layer.t.bias)
        expected = t * getattr(torch, activation)(expected @ layer.h.weight.T + layer.h.bias) + (1 - t) * expected
    given = torch.randn_like(x)
    results = [(y, *torch.autograd.grad(y, [x, *stack.parameters()], given)) for y in (stack(x), expected)]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-11)


def test_each_layer_has_its_own_two_affine_maps_and_starts_from_the_gate_bias():
    stack = gw.nn.Highway(50, 4, gate_bias=-3)
    assert sum(p.numel() for p in stack.parameters()) == 4 * 2 * 50 * 51
    assert all((layer.t.bias == -3).all() for layer in stack.layers)
    assert not torch.equal(stack.layers[0].h.weight, stack.layers[1].h.weight)


def test_bad_settings_and_input_are_named():
    with pytest.raises(ValueError, match=r"\[\.\.\., 5\], got \[5, 4\]"):
        gw.nn.Highway(5)(torch.zeros(5, 4))
    with pytest.raises(ValueError, match="not 'swish'"):
        gw.nn.Highway(5, activation="swish")
    with pytest.raises(ValueError, match="must be a name"):
        gw.nn.Highway(5, activation=torch.relu)
    with pytest.raises(ValueError, match="finite"):
        gw.nn.Highway(5, gate_bias=float("nan"))
