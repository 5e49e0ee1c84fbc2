import math

import pytest
import torch

import gatework as gw


def unit(cell, **biases):
    """One unit with no weights, so that each pre-activation is its bias."""
    layer = gw.nn.Recurrent(cell, 1, 1, dtype=torch.float64)
    for name, parameter in layer.layers[0].named_parameters():
        parameter.data.fill_(biases.get(name.removesuffix(".bias"), 0))
    return layer


def scalars(*values):
    return tuple(torch.full((1, 1, 1), float(value), dtype=torch.float64, requires_grad=True) for value in values)


def logit(p):
    return math.log(p / (1 - p))


def test_one_lstm_step_and_its_gradients():
    layer, (x, h, c) = unit(gw.cells.lstm, f=1, i=0, o=2, g=1), scalars(0, 0, 0.5)
    y, (_, new_c) = layer(x, (h, c))
    y.backward()
    gradients = [layer.layers[0].get_parameter(f"{gate}.bias").grad.item() for gate in "fiog"]
    assert [new_c.item(), y.item()] == pytest.approx([0.746326, 0.557502], abs=5e-7)
    assert [*gradients, c.grad.item()] == pytest.approx([0.051898, 0.100516, 0.066456, 0.110857, 0.385944], abs=5e-7)


def test_one_lstm_step_from_gate_values():
    layer, (x, h, c) = unit(gw.cells.lstm, f=logit(0.9), i=0, g=math.atanh(0.8), o=logit(0.6)), scalars(0, 0, 1)
    y, (_, new_c) = layer(x, (h, c))
    assert new_c.item() == pytest.approx(1.3, abs=1e-12)
    assert y.item() == pytest.approx(0.517, abs=5e-4)


def survival(layer, state, steps):
    hx = scalars(*[0] * len(layer._state_widths))
    finals = layer(torch.zeros(steps, 1, 1, dtype=torch.float64, requires_grad=True), hx)[1]
    return torch.autograd.grad(finals[state].sum(), hx[state])[0].item()


@pytest.mark.parametrize(("forget", "steps", "rounded"), [(0.95, 20, 0.36), (0.99, 100, 0.37)])
def test_the_gradient_along_the_cell_state_is_the_product_of_the_forget_gates(forget, steps, rounded):
    found = survival(unit(gw.cells.lstm, f=logit(forget)), 1, steps)
    assert found == pytest.approx(forget**steps, rel=1e-12)
    assert round(found, 2) == rounded


def test_the_1997_cell_keeps_its_gradient_exactly():
    assert survival(unit(gw.cells.lstm1997), 1, 1000) == 1


def test_a_plain_rnn_loses_its_gradient():
    layer = unit(gw.cells.rnn)
    layer.layers[0].h.weight.data[0, 1] = 0.5
    assert survival(layer, 0, 20) == pytest.approx(9.5e-7, rel=5e-3)


def test_hochreiters_bound():
    torch.manual_seed(0)
    n, largest = 12, 0.3
    layer = gw.nn.Recurrent(gw.cells.rnn.with_options(activation="sigmoid"), 5, n, dtype=torch.float64)
    layer.layers[0].h.weight.data.uniform_(0.9 * largest, largest)
    layer.layers[0].h.bias.data.fill_(-0.475 * n * largest)  # near the steepest point, so that the bound is near too
    for steps in (1, 5, 20):
        h = torch.full((1, 1, n), 0.5, dtype=torch.float64, requires_grad=True)
        (gradient,) = torch.autograd.grad(layer(torch.zeros(steps, 1, 5, dtype=torch.float64), h)[1].sum(), h)
        bound = n * (n * largest / 4) ** steps
        assert bound / 100 < gradient.abs().max() <= bound
