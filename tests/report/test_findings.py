"""Each finding is raised by a model built to have that fault, and by no healthy one."""

import math

import pytest
import torch

import gatework as gw

INPUTS, UNITS, STEPS = 3, 8, 100
SICK = (0, 1, 2)  # the units that are given the fault


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def healthy_lstm(**options):
    return gw.nn.LSTM(INPUTS, UNITS, **({"chrono": STEPS} | options))


def held(model, **gates):
    """Hold each named gate of the sick units at a net input."""
    for gate, net in gates.items():
        rows = ["ifgo".index(gate) * UNITS + unit for unit in SICK]
        for weight in model.parameters():
            weight.data[rows] = 0
        model.bias_ih_l0.data[rows] = net
    return model


def rnn(factor):
    model = gw.nn.RNN(INPUTS, UNITS, bias=False)
    torch.nn.init.orthogonal_(model.weight_hh_l0, factor)
    return model


def findings(model, scale=1.0, **options):
    return gw.report.analyse(model, scale * torch.randn(STEPS, 4, INPUTS), **options).findings


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (healthy_lstm, 1),
        (lambda: healthy_lstm(bidirectional=True, num_layers=2), 1),
        (lambda: gw.nn.GRU(INPUTS, UNITS, chrono=STEPS), 1),
        (lambda: rnn(1), 0.1),
    ],
)
def test_a_healthy_model_has_no_findings(make, scale, seed):
    torch.manual_seed(seed)
    assert findings(make(), scale) == []


@pytest.mark.parametrize(
    ("gates", "kind", "value"),
    [
        ({"o": 8}, "saturated", "output"),
        ({"f": 12}, "saturated", "forget"),
        ({"g": 5}, "saturated", "candidate"),
        ({"o": -8}, "dead gate", "output"),
        ({"i": -12}, "dead gate", "input"),
        ({"f": 5, "i": 0, "g": 1}, "drift", "c"),
        ({"f": 0, "i": 0, "g": 1, "o": 0}, "constant", "h"),
    ],
)
def test_a_fault_in_some_units_is_found_in_just_those(gates, kind, value):
    (found,) = [each for each in findings(held(healthy_lstm(), **gates)) if each.kind == kind]
    assert (found.layer, found.value, found.units) == ("layer 0", value, SICK)
    assert "3 of 8 units" in found.message
    assert found.remedy in str(found)


def test_an_unscaled_input_saturates():
    assert "saturated" in [each.kind for each in findings(healthy_lstm(), scale=1000)]


def test_a_large_but_steady_state_is_not_drift():
    assert "drift" not in [each.kind for each in findings(held(healthy_lstm(), f=2.2, i=3, g=2))]


def test_drift_is_judged_along_the_layers_own_direction():
    model = held(healthy_lstm(bidirectional=True), f=0, i=0, g=1)
    model.bias_ih_l0_reverse.data[[gate * UNITS + unit for gate in range(3) for unit in SICK]] = 8
    assert [each.layer for each in findings(model) if each.kind == "drift"] == ["layer 0, reverse"]


@pytest.mark.parametrize(
    ("make", "remedy"), [(lambda: rnn(0.5), "use a cell with"), (lambda: gw.nn.LSTM(INPUTS, UNITS), "forget_bias")]
)
def test_a_vanishing_gradient_gets_the_remedy_that_suits_the_cell(make, remedy):
    found = findings(make())[0]
    assert found.kind == "vanishing gradient"
    assert remedy in found.remedy


@pytest.mark.parametrize(("factor", "message"), [(1.2, "by lag 26"), (4, "more than a float holds")])
def test_an_exploding_gradient_is_found(factor, message):
    found = findings(rnn(factor), scale=0)[0]  # 1.2 ** 26 is the first power over 100
    assert found.kind == "exploding gradient"
    assert message in found.message


def test_a_window_is_long_only_beside_a_short_memory():
    assert findings(rnn(0.5))[-1].kind == "long window"
    assert "long window" not in [each.kind for each in findings(rnn(0.5), window=20)]


def test_an_overflow_is_the_only_finding_and_still_gets_its_page(tmp_path):
    analysis = gw.report.analyse(held(healthy_lstm(), g=math.nan), torch.randn(STEPS, INPUTS))
    assert [each.kind for each in analysis.findings] == ["overflow"]
    assert str(analysis).startswith("Overflow in layer 0")
    gw.report.write_report(analysis, tmp_path / "report.html")
    assert "becomes NaN or infinite" in (tmp_path / "report.html").read_text("utf-8")


def test_a_single_step_says_nothing_either_way():
    analysis = gw.report.analyse(rnn(0.5), torch.randn(1, INPUTS))
    assert analysis.findings == []
    assert "too short to judge" in str(analysis)
    assert "too long to measure" in str(analysis)


def test_a_constant_input_is_not_blamed_on_the_cells():
    analysis = gw.report.analyse(gw.nn.LSTM(INPUTS, UNITS), torch.ones(STEPS, INPUTS))
    assert "constant" not in [each.kind for each in analysis.findings]
