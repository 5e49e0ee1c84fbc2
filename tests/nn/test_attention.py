import math

import pytest
import torch

import gatework as gw

LENGTHS = [4, 1, 0, 3]


@pytest.fixture
def problem():
    torch.manual_seed(0)
    memory = torch.randn(4, 4, 5, dtype=torch.float64)
    for sample, length in enumerate(LENGTHS):
        memory[sample, length:] = math.nan
    return gw.nn.Attention(3, 5, 6, dtype=torch.float64), torch.randn(4, 2, 3, dtype=torch.float64), memory


def test_follows_the_equations_on_the_real_steps_alone(problem):
    attention, queries, memory = problem
    w, u, b, v = attention.query.weight, attention.key.weight, attention.key.bias, attention.score.weight[0]
    contexts, weights = torch.zeros(4, 2, 5, dtype=torch.float64), torch.zeros(4, 2, 4, dtype=torch.float64)
    for sample, length in enumerate(LENGTHS):
        for i, s in enumerate(queries[sample]):
            energies = [torch.exp(v @ torch.tanh(w @ s + u @ h + b)) for h in memory[sample, :length]]
            for j, energy in enumerate(energies):
                weights[sample, i, j] = energy / sum(energies)
                contexts[sample, i] += energy / sum(energies) * memory[sample, j]
    torch.testing.assert_close(attention(queries, memory, LENGTHS), (contexts, weights))
    one = attention(queries[:, 1], attention.prepare(memory, LENGTHS))
    torch.testing.assert_close(one, (contexts[:, 1], weights[:, 1]))


def test_gradients_are_right_and_padding_does_not_reach_them(problem):
    attention, queries, memory = problem
    inputs = queries.requires_grad_(), memory.nan_to_num().requires_grad_()
    assert torch.autograd.gradcheck(lambda *both: attention(*both, LENGTHS), inputs)
    clean, dirty = (
        torch.autograd.grad(attention(queries, each, LENGTHS)[0].sum(), [queries, each, *attention.parameters()])
        for each in (inputs[1], memory.requires_grad_())
    )
    torch.testing.assert_close(dirty, clean)


def test_refuses_shapes_that_would_broadcast(problem):
    attention, queries, memory = problem
    with pytest.raises(ValueError, match=r"a query of \[4, 3\]"):
        attention(queries[:1], memory)
    with pytest.raises(ValueError, match=r"a memory of \[batch, steps, 5\]"):
        attention(queries, memory[0])
    with pytest.raises(ValueError, match="its own lengths"):
        attention(queries, attention.prepare(memory), LENGTHS)
