"""Ops on sparse tensors run at once and whole, but what they make is planned."""

import pytest
import torch
from torch import nn
from twins import Net, same_when_fitted, state_of

from snugfit.capture.tensors import bytes_by_storage

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
NODES, WIDTH = 4096, 64
LAYOUTS = {
    "coo": torch.Tensor.coalesce,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
}


def adjacency(values):
    ends = torch.randint(NODES, (2, len(values)))
    return torch.sparse_coo_tensor(ends, values, (NODES, NODES), check_invariants=False)


def trained(fit, forward, graph):
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))
    model, x = fit(Net(forward, layers=layers)), torch.randn(NODES, WIDTH)
    for _ in range(2):
        model(x, graph).backward()
    return state_of(model)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_graph_network_fits_in_half_of_its_memory(layout):
    def convolved(net, x, graph):
        for layer in net.layers:
            x = layer(graph @ x).relu()
        return x.square().mean()

    def program(fit):
        return trained(fit, convolved, LAYOUTS[layout](adjacency(torch.rand(NODES))))

    report = same_when_fitted(program, "12MiB")
    assert report.measured_peak <= report.budget < report.plain_peak / 2


def test_sparse_tensors_that_autograd_saves_count():
    def with_new_edges(net, x, _):
        for layer in net.layers:
            x = layer(adjacency(torch.full((4 * NODES,), 0.25)) @ x).tanh()
        return x.square().mean()

    report = same_when_fitted(lambda fit: trained(fit, with_new_edges, None), "16MiB")
    assert report.measured_peak <= report.budget < report.plain_peak


def test_a_compressed_tensor_has_the_bytes_of_its_parts():
    graph = torch.eye(100).to_sparse_csr().requires_grad_()
    assert sorted(bytes_by_storage([graph], graph.device).values())[:2] == [400, 808]
