import warnings

import pytest
import safetensors.torch
import torch
from convert.conversions import assert_close, convert, normal, run
from torch import nn

import gatework as gw

X = normal(2, 6, 3)
both_formats = pytest.mark.parametrize("suffix", [".pt", ".safetensors"])


def saved(weights, path):
    (torch.save if path.suffix == ".pt" else safetensors.torch.save_file)(weights, path)
    return path


def output(module):
    with warnings.catch_warnings(action="ignore"):
        return module(torch.from_numpy(X).to(module.weight_ih_l0.dtype).transpose(0, 1))[0].transpose(0, 1).detach()


@both_formats
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), {}),
        (lambda: nn.LSTM(3, 4, 2, proj_size=2, bias=False, bidirectional=True), {}),
        (lambda: nn.LSTM(3, 4, dtype=torch.float64), {}),
        (lambda: nn.GRU(3, 4, 11), {"reset_after": True}),
        (lambda: nn.RNN(3, 4, 2, "relu"), {"nonlinearity": "relu"}),
    ],
)
def test_a_layer_matches_torch(make, options, suffix, tmp_path, capsys, recwarn):
    module = make()
    path = saved(module.state_dict(), tmp_path / f"weights{suffix}")
    assert_close(run(gw.load(path, **options), X), output(module))
    flags = [f"--option={name}={value}" for name, value in options.items()]
    assert convert(path, tmp_path / "model.safetensors", *flags) == 0
    assert "checked the import against torch" in capsys.readouterr().err
    assert not [each for each in recwarn if "assumed" in str(each.message)]


@pytest.mark.filterwarnings("ignore:weights alone")
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_runs_over_time(kind, tmp_path):
    cell, state = kind(3, 4), None
    y = run(gw.load(saved(cell.state_dict(), tmp_path / "cell.pt")), X)
    for time in range(X.shape[1]):
        state = cell(torch.from_numpy(X[:, time]), state)
        assert_close(y[:, time], (state[0] if kind is nn.LSTMCell else state).detach())


@both_formats
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_widened(dtype, suffix, tmp_path):
    module = nn.LSTM(3, 4).to(dtype)
    network = gw.load(saved(module.state_dict(), tmp_path / f"weights{suffix}"))
    assert_close(run(network, X), output(module.float()))


def test_assumptions_are_named(tmp_path):
    module = nn.RNN(3, 4)
    with pytest.warns(UserWarning, match="assumed: nonlinearity='tanh'"):
        assert_close(run(gw.load(saved(module.state_dict(), tmp_path / "rnn.pt")), X), output(module))
    for options, message in (({"nonlinearity": "gelu"}, "'tanh' or 'relu'"), ({"bias": False}, "takes: nonlinearity")):
        with pytest.raises(ValueError, match=message):
            gw.load(tmp_path / "rnn.pt", **options)


def test_a_coupled_lstm_is_not_taken_for_a_gru_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="LSTM with coupled gates"):
        gw.load(saved(gw.nn.LSTM(3, 4, coupled=True).state_dict(), tmp_path / "weights.pt"))


def test_a_layer_is_chosen_from_a_training_checkpoint(tmp_path):
    model = nn.ModuleDict({"encoder": nn.LSTM(3, 4), "encoder2": nn.LSTM(3, 2), "head": nn.Linear(4, 1)})
    path = saved({"epoch": 3, "model": model.state_dict(), "losses": [0.5]}, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=r"layer=NAME.*'model.encoder', 'model.encoder2'"):
        gw.load(path)
    for name in ("model.encoder", "encoder", "encoder."):
        assert_close(run(gw.load(path, layer=name), X), output(model["encoder"]))
    with pytest.raises(ValueError, match="no recurrent layer 'head'"):
        gw.load(path, layer="head")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias_hh_l1": None}, "lacks 'bias_hh_l1'"),
        ({"weight_ih_l0": None}, "no weights of a torch LSTM"),
        ({"peep_i_l0": torch.ones(4)}, "'peep_i_l0' is no weight of torch's own"),
        ({"weight_hh_l0": torch.ones(8, 4)}, "fit no LSTM"),
        ({"bias_ih_l0": torch.ones(4)}, "do not make one LSTM"),
        ({"weight_ih_l1": torch.ones(16, 5)}, "takes 5 features"),
        ({"weight_ih_l0": torch.ones(16, 3, dtype=torch.int8)}, "quantised"),
        ({"weight_ih_l0": torch.ones(16, 3).to_sparse()}, "sparse"),
        ({"weight_ih_l0": torch.ones(1).expand(1 << 20, 1 << 20)}, "would unpack"),
    ],
)
def test_odd_weights_are_refused_by_name(change, message, tmp_path):
    weights = {name: value for name, value in (nn.LSTM(3, 4, 2).state_dict() | change).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        gw.load(saved(weights, tmp_path / "weights.pt"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_files_that_hold_code_are_refused(tmp_path):
    torch.jit.save(torch.jit.script(nn.Linear(1, 1)), tmp_path / "script.pt")
    for path in (saved(nn.LSTM(3, 4), tmp_path / "module.pt"), tmp_path / "script.pt"):
        with pytest.raises(ValueError, match=r"code.*state_dict"):
            gw.load(path)


def test_a_dict_that_holds_itself_is_refused(tmp_path):
    loop = {}
    loop["again"] = loop
    with pytest.raises(ValueError, match="levels of dicts"):
        gw.load(saved(loop, tmp_path / "loop.pt"))


def test_an_imported_layer_trains_further(tmp_path):
    module = nn.LSTM(3, 4)
    layers = gw.nn.load(saved(module.state_dict(), tmp_path / "weights.pt"))
    with gw.backend("reference"):
        y = layers(torch.from_numpy(X))
        y.sum().backward()
    assert_close(y.detach(), output(module))
    assert all(parameter.grad.any() for parameter in layers.parameters())
