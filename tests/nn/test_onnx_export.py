import numpy as np
import pytest
import torch

import gatework as gw

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Calling(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs):
        y, states = self.call(self.layer, *inputs)
        return y, *(states if isinstance(states, tuple) else [states])


def export(model, example, axes, dynamo, path):
    """`axes` names each input's dynamic axes."""
    names = [f"input{index}" for index in range(len(example))]
    if dynamo:
        shapes = {"dynamic_shapes": (tuple(dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes),)}
    else:
        shapes = {"dynamic_axes": dict(zip(names, axes, strict=True))}
    torch.onnx.export(model.eval(), example, path, input_names=names, dynamo=dynamo, verbose=False, **shapes)
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_same(model, inputs, path):
    session = onnxruntime.InferenceSession(path)
    found = session.run(None, {f"input{index}": value.numpy() for index, value in enumerate(inputs)})
    with torch.no_grad(), gw.backend("reference"):
        for ours, theirs in zip(model(*inputs), found, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-5)


def randomised(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.7, 0.7)
    return layer


@pytest.mark.parametrize(
    ("layer", "operator", "dynamo"),
    [
        (lambda: gw.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), "LSTM", False),
        (lambda: gw.nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True), "LSTM", True),
        (lambda: gw.nn.LSTM(3, 4, peephole=True, coupled=True, recurrent_dropout=0.5), "LSTM", False),
        (lambda: gw.nn.LSTM(3, 4, peephole=True, bias=False), "LSTM", True),
        (lambda: gw.nn.GRU(3, 4), "GRU", False),
        (lambda: gw.nn.GRU(3, 4, reset_after=False), "GRU", True),
        (lambda: gw.nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), "RNN", False),
        (lambda: gw.nn.Recurrent(gw.cells.rnn, 3, 4), "RNN", True),
    ],
)
def test_length_and_batch_stay_dynamic(layer, operator, dynamo, tmp_path):
    model, path = Calling(randomised(layer()), lambda layer, x: layer(x)), tmp_path / "model.onnx"
    operators = export(model, (torch.randn(5, 2, 3),), [{0: "first", 1: "second"}], dynamo, path)
    assert operators.count(operator) == model.layer.num_layers
    assert_same(model, [torch.randn(9, 6, 3)], path)
    assert_same(model, [torch.randn(1, 1, 3)], path)


@both_exporters
def test_lengths_and_initial_states_are_inputs(dynamo, tmp_path):
    layer, path = randomised(gw.nn.LSTM(3, 4, 2, bidirectional=True)), tmp_path / "model.onnx"
    model = Calling(layer, lambda layer, x, lengths, h, c: layer(x, (h, c), lengths=lengths))

    def inputs(steps, lengths):
        return torch.randn(steps, len(lengths), 3), torch.tensor(lengths), *torch.randn(2, 4, len(lengths), 4).clone()

    export(model, inputs(5, [5, 2]), [{0: "time", 1: "batch"}, {0: "batch"}, {1: "batch"}, {1: "batch"}], dynamo, path)
    assert_same(model, inputs(8, [3, 0, 8, 1]), path)


@both_exporters
def test_a_step_of_any_cell_exports(dynamo, tmp_path):
    layer, path = gw.nn.Recurrent(gw.cells.minimal_gated_unit, 3, 4), tmp_path / "model.onnx"
    model = Calling(layer, lambda layer, x, h: layer.step(x, h))
    export(model, (torch.randn(2, 3), torch.randn(1, 2, 4)), [{0: "batch"}, {1: "batch"}], dynamo, path)
    assert_same(model, [torch.randn(5, 3), torch.randn(1, 5, 4)], path)


@both_exporters
@pytest.mark.parametrize(
    ("options", "resets"),
    [({"layer_norm": True}, False), ({"proj_size": 2}, False), ({"zoneout": 0.1}, False), ({}, True)],
)
def test_what_the_operator_lacks_is_refused(options, resets, dynamo, tmp_path):
    model = Calling(gw.nn.LSTM(3, 4, **options), lambda layer, x: layer(x, resets=x[..., 0] > 0 if resets else None))
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match="gatework convert"):
        export(model, (torch.randn(5, 2, 3),), [{0: "time"}], dynamo, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
