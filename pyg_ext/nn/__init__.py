"""Layers and models."""

from pyg_ext.nn.activating import activate
from pyg_ext.nn.dropout import Dropout
from pyg_ext.nn.gat_conv import GATConv
from pyg_ext.nn.gatv2_conv import GATv2Conv
from pyg_ext.nn.gcn_conv import GCNConv
from pyg_ext.nn.gin_conv import GINConv
from pyg_ext.nn.graph_conv import GraphConv
from pyg_ext.nn.lg_conv import LGConv
from pyg_ext.nn.links import LinkPredictor
from pyg_ext.nn.models import GAT, GCN
from pyg_ext.nn.molecules import MoleculeGAT, MoleculeGCN
from pyg_ext.nn.pointer import PointerNet
from pyg_ext.nn.pointer_aggregation import PointerAggregation
from pyg_ext.nn.sage_conv import SAGEConv

__all__ = [
    "GAT",
    "GCN",
    "Dropout",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GraphConv",
    "LGConv",
    "LinkPredictor",
    "MoleculeGAT",
    "MoleculeGCN",
    "PointerAggregation",
    "PointerNet",
    "SAGEConv",
    "activate",
]
