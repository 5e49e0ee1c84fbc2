import pickle

import gatework as gw
from gatework.graph import program
from gatework.graph.serialize import from_json, to_json
from gatework.graph.stages import schedule
from gatework.graph.trace import trace


def graph_of(cell, **options):
    return trace(cell.with_options(**options), 40, 8).training


def shape_of(cell, **options):
    """For each stage of a step, the number of results of each wide product, and of passes over the row."""
    during = schedule(program.inference(graph_of(cell, **options))).phases[1]
    return [([len(group.results) for group in stage.products], len(stage.rows)) for stage in during]


def test_an_lstm_step_is_one_product_and_one_loop():
    assert shape_of(gw.cells.lstm, peephole=True) == [([4], 1)]


def test_a_product_of_a_computed_value_waits_for_its_own_stage():
    assert shape_of(gw.cells.gru, reset_after=False) == [([2], 1), ([1], 1)]


def test_a_projection_writes_straight_into_its_state():
    stages = schedule(program.inference(graph_of(gw.cells.lstm, proj_size=3))).phases[1]
    assert [[node.width for node in group.results] for stage in stages for group in stage.products] == [[8] * 4, [3]]


def test_an_lstm_saves_only_its_gates_and_states():
    forward, _ = program.training(graph_of(gw.cells.lstm), [0])
    assert sorted(node.op for node in forward.saves) == ["sigmoid"] * 3 + ["state"] * 2 + ["tanh"]


def test_a_graph_comes_back_from_json_and_from_a_pickle_as_the_same_nodes():
    graph = graph_of(gw.cells.slstm)
    for copy in (from_json(to_json(graph)), pickle.loads(pickle.dumps(graph))):
        assert all(a is b for a, b in zip(copy.nodes, graph.nodes, strict=True))
        assert (copy.states, copy.parameters, copy.recorded) == (graph.states, graph.parameters, graph.recorded)
