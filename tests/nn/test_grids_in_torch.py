"""Highway and grid layers under PyTorch's own features."""

import copy
import pickle

import pytest
import torch

import gatework as gw

CASES = {
    "highway": (lambda: gw.nn.Highway(5, 2), (4, 5), {}),
    "mdlstm": (lambda: gw.nn.MDLSTM(3, 5), (2, 3, 3, 4), {}),
    "mdlstm with sizes": (lambda: gw.nn.MDLSTM(3, 5), (2, 3, 3, 4), {"sizes": torch.tensor([[3, 2], [1, 4]])}),
    "grid lstm": (lambda: gw.nn.GridLSTM(3, 5, 3), (4, 2, 3), {}),
}


class Model(torch.nn.Module):
    def __init__(self, layer, options):
        super().__init__()
        self.layer, self.options = layer, options

    def forward(self, x):
        y = self.layer(x, **self.options)
        return y[0] if isinstance(y, tuple) else y


@pytest.fixture(params=CASES)
def case(request):
    torch.manual_seed(0)
    build, shape, options = CASES[request.param]
    return Model(build(), options), torch.randn(shape, requires_grad=True)


def results(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])


def test_copies_give_the_same_results(case):
    model, x = case
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(results(other, x), results(model, x), rtol=0, atol=0)
        other.layer.reset_parameters()
        assert not any(map(torch.equal, *([p for p in m.parameters() if p.dim() == 2] for m in (model, other))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_compute_in_float32(case, dtype):
    model, x = case[0].to(dtype), case[1].to(dtype)
    found = results(model, x)
    assert {each.dtype for each in found} == {dtype}
    assert torch.equal(found[0], model.float()(x.float()).to(dtype))


def test_autocast_computes_in_float32(case):
    model, x = case[0], case[1].bfloat16()
    with torch.autocast("cpu"):
        y = model(x)
    assert torch.equal(y, model(x.float()))


def test_torch_compile_takes_it_whole(case):
    model, x = case
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled, x), results(model, x))


def test_one_compiled_graph_serves_images_of_any_size():
    torch.compiler.reset()
    layer = gw.nn.MDLSTM(3, 5)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for stance, shape in [("default", (2, 3, 6, 4)), ("fail_on_recompile", (4, 3, 5, 7))]:
        x = torch.randn(shape, requires_grad=True)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, x), results(layer, x))


def test_func_grad_agrees_with_autograd(case):
    model, x = case

    def loss(x, parameters):
        return torch.func.functional_call(model, parameters, (x,)).square().sum()

    for_x, for_parameters = torch.func.grad(loss, (0, 1))(x, dict(model.named_parameters()))
    torch.testing.assert_close((for_x, *for_parameters.values()), results(model, x)[1:])


def test_second_derivatives_agree_with_finite_differences(case):
    model, x = case
    assert torch.autograd.gradgradcheck(model.double(), x.detach().double().requires_grad_(), fast_mode=True)
