"""PyG's own classes, with our constructors."""

import pickle

import pytest
import torch
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader, NodeLoader
from torch_geometric.sampler import NeighborSampler

from pyg_ext import loader as ours
from pyg_ext.loader.adoption import constructors
from tests.loader.graphs import RATES, assert_typed_part_of, ratings


class Marking(NeighborLoader):
    def __init__(self, data, mark):
        self.mark = mark
        super().__init__(data=data, num_neighbors=[2], input_nodes="user")

    def filter_fn(self, out):
        batch = super().filter_fn(out)
        batch.mark = self.mark
        return batch


@pytest.fixture
def adopting(monkeypatch):
    for kind, constructor in constructors().items():
        monkeypatch.setattr(kind, "__init__", constructor)
    return monkeypatch


def test_instances_become_ours_and_stay_so(adopting):
    data = ratings()
    loaders = NeighborLoader(data, [2], "user"), LinkNeighborLoader(data, [2], RATES)
    sampler = NeighborSampler(data, [2], time_attr="time")
    adopting.undo()
    assert [*map(type, loaders), type(sampler)] == [ours.NeighborLoader, ours.LinkNeighborLoader, ours.NeighborSampler]
    for loader in (*loaders, NodeLoader(data, sampler, "user", torch.full((20,), 50))):
        assert_typed_part_of(batch := loader([1, 2]), data)
        assert batch.num_edges > 0


def test_a_subclass_keeps_its_methods_and_can_be_pickled(adopting):
    loader = Marking(data := ratings(), mark=7)
    adopting.undo()
    for each in (loader, pickle.loads(pickle.dumps(loader)), type(loader)(data, 7)):
        assert isinstance(each, Marking)
        assert isinstance(each, ours.NeighborLoader)
        assert each([1]).mark == 7
