"""The recurrence between chunks: its gradients, and the size of the graph that torch.compile gets."""

import pytest
import torch

from ops.delta_rule import chunked_delta_rule
from ops.linear_attention import chunked_linear_attention, pass_states


@pytest.mark.parametrize("transition_shape, is_dense", [((3, 3), True), ((3, 1), False), ((1, 1), False)])
@pytest.mark.parametrize("chunk_count", [1, 4])
def test_gradients_match_finite_differences(transition_shape, is_dense, chunk_count):
    torch.manual_seed(0)
    updates = torch.randn(1, chunk_count, 2, 3, 2, dtype=torch.float64, requires_grad=True)
    transitions = torch.randn(1, chunk_count, 2, *transition_shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda *inputs: pass_states(*inputs, is_dense), (updates, transitions))


@pytest.mark.parametrize(
    "function, gate_shapes",
    [(chunked_linear_attention, [(2, 1)]), (chunked_linear_attention, [(2, 4)]), (chunked_delta_rule, [(2,), (2,)])],
    ids=["SSD", "GLA", "delta rule"],
)
def test_graph_size_is_independent_of_sequence_length(function, gate_shapes):
    node_counts = []

    def count_nodes(graph_module, example_inputs):
        node_counts.append(len(graph_module.graph.nodes))
        return graph_module

    for length in 64, 1024:
        gates = [-torch.rand(1, length, *shape) for shape in gate_shapes]
        torch.compile(function, backend=count_nodes, fullgraph=True, dynamic=False)(
            *torch.randn(3, 1, length, 2, 4), *gates
        )
    assert len(node_counts) == 2 and node_counts[0] == node_counts[1]
