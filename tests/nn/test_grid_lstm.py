import pytest
import torch

import gatework as gw

INPUTS, UNITS = 3, 5


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def affine(part, v):
    return v @ part.weight.T + part.bias


def transform(weights, hs, c):
    v = torch.cat(hs, -1)
    c = affine(weights.f, v).sigmoid() * c + affine(weights.i, v).sigmoid() * affine(weights.g, v).tanh()
    return affine(weights.o, v).sigmoid() * c.tanh(), c


def plain_loop(layer, x, hx):
    """A step at a time, up through all the blocks."""
    hs, cs, ys = list(hx[0]), list(hx[1]), []
    for x_t in x:
        h, c = affine(layer.input.h, x_t), affine(layer.input.c, x_t)
        for n in range(layer.num_layers):
            block, old = layer.layers[0 if layer.tied else n], (h, hs[n])
            if layer.priority == "time":
                h, c = transform(block.depth, old, c)
                hs[n], cs[n] = transform(block.time, (h, hs[n]), cs[n])
            else:
                hs[n], cs[n] = transform(block.time, old, cs[n])
                h, c = transform(block.depth, (h, hs[n]) if layer.priority else old, c)
        ys.append(torch.cat([h, c], -1))
    return torch.stack(ys), (torch.stack(hs), torch.stack(cs))


def assert_agree(found, expected, sources):
    found, expected = ([y, *states] for y, states in (found, expected))
    given = [torch.randn_like(result) for result in expected]
    results = [(*each, *torch.autograd.grad(each, sources, given)) for each in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-11)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("priority", ["depth", "time", None])
def test_it_matches_a_plain_loop(priority, tied):
    layer = gw.nn.GridLSTM(INPUTS, UNITS, 3, tied=tied, priority=priority, dtype=torch.float64)
    x, hx = randn(6, 2, INPUTS), (randn(3, 2, UNITS), randn(3, 2, UNITS))
    assert_agree(layer(x, hx), plain_loop(layer, x, hx), [x, *hx, *layer.parameters()])


@pytest.mark.parametrize("tied", [True, False])
def test_the_depth_only_form_matches_a_plain_loop(tied):
    layer, x = gw.nn.GridLSTM(INPUTS, UNITS, 4, tied=tied, depth_only=True, dtype=torch.float64), randn(7, INPUTS)
    h, c = affine(layer.input.h, x), affine(layer.input.c, x)
    for n in range(4):
        h, c = transform(layer.layers[0 if tied else n].depth, [h], c)
    assert_agree(layer(x), (torch.cat([h, c], -1), ()), [x, *layer.parameters()])


def test_each_padded_sequence_gives_what_it_would_alone_though_the_padding_is_nan():
    layer, lengths = gw.nn.GridLSTM(INPUTS, UNITS, 3, batch_first=True, dtype=torch.float64), [2, 5, 1]
    x, zeros = randn(3, 5, INPUTS), torch.zeros(3, 1, UNITS, dtype=torch.float64)
    alone = [plain_loop(layer, x[row, :length, None], (zeros, zeros)) for row, length in enumerate(lengths)]
    y = torch.nn.utils.rnn.pad_sequence([y[:, 0] for y, _ in alone], batch_first=True)
    finals = [torch.cat([states[index] for _, states in alone], 1) for index in range(2)]
    padded = torch.where(torch.arange(5)[:, None] < torch.tensor(lengths)[:, None, None], x, torch.nan)
    assert_agree(layer(padded, lengths=lengths), (y, finals), [x, *layer.parameters()])


def test_steps_make_up_the_sequence():
    layer, x, hx = gw.nn.GridLSTM(INPUTS, UNITS, 3, dtype=torch.float64), randn(4, 2, INPUTS), None
    for x_t, expected in zip(x, layer(x)[0], strict=True):
        y, hx = layer.step(x_t, hx)
        torch.testing.assert_close(y, expected)


def test_it_records_both_axes_gates_and_the_states_gradients():
    layer, x = gw.nn.GridLSTM(INPUTS, UNITS, dtype=torch.float64), randn(4, 2, INPUTS)
    with gw.backend("reference"):
        seen = layer.record(x, loss=lambda y, _: y[-1].sum())
        hx = [state.detach().requires_grad_() for state in layer(x[:3])[1]]
        (expected,) = torch.autograd.grad(layer(x[3:], hx)[0].sum(), hx[0])
        c = seen["depth.forget"] * affine(layer.input.c, x) + seen["depth.input"] * seen["depth.candidate"]
        torch.testing.assert_close(c[0], layer(x)[0][..., UNITS:])
    torch.testing.assert_close(seen["h"], seen["time.output"] * seen["c"].tanh())
    torch.testing.assert_close(seen["h.grad"][:, 2], expected)


@pytest.mark.parametrize(("tied", "blocks"), [(True, 1), (False, 6)])
@pytest.mark.parametrize(("depth_only", "axes"), [(True, 1), (False, 2)])
def test_the_parameter_count_is_the_papers(tied, blocks, depth_only, axes):
    layer = gw.nn.GridLSTM(7, 10, 6, tied=tied, depth_only=depth_only)
    assert sum(p.numel() for p in layer.parameters()) == blocks * axes * 4 * 10 * (axes * 10 + 1) + 2 * 10 * (7 + 1)


def test_forget_bias_reaches_every_forget_gate_and_no_other():
    layer = gw.nn.GridLSTM(INPUTS, UNITS, 2, tied=False, forget_bias=3)
    found = {name for name, parameter in layer.named_parameters() if (parameter == 3).all()}
    assert found == {f"layers.{n}.{axis}.f.bias" for n in range(2) for axis in ("time", "depth")}


def test_an_unknown_priority_is_refused():
    with pytest.raises(ValueError, match='"depth", "time" or None'):
        gw.nn.GridLSTM(INPUTS, UNITS, priority="width")
