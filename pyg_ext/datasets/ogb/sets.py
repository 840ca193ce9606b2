"""What the Open Graph Benchmark (Hu et al. 2020) fixes for each set: its archive, its split and its score."""

from typing import Literal, NamedTuple

# How many values each column of a molecule's atom and bond features can take.
ATOM_CATEGORIES = (119, 5, 12, 12, 10, 6, 6, 2, 2)
BOND_CATEGORIES = (5, 6, 2)


class OgbSet(NamedTuple):
    """`family` is ogb's package for the set. `targets` counts the labels of a node or graph."""

    family: str
    archive: str
    split: str
    metric: str
    targets: int = 1
    classes: int = 2
    directed: bool = False
    layout: Literal["csv", "binary", "typed"] = "csv"

    @property
    def outputs(self) -> int:
        return self.classes if self.targets == 1 else self.targets


def _molecules(archive: str, metric: str = "rocauc", targets: int = 1) -> OgbSet:
    return OgbSet("graphproppred", archive, "scaffold", metric, targets)


SETS = {
    "ogbn-arxiv": OgbSet("nodeproppred", "arxiv", "time", "acc", classes=40, directed=True),
    "ogbn-products": OgbSet("nodeproppred", "products", "sales_ranking", "acc", classes=47),
    "ogbn-proteins": OgbSet("nodeproppred", "proteins", "species", "rocauc", targets=112),
    "ogbn-mag": OgbSet("nodeproppred", "mag", "time", "acc", classes=349, directed=True, layout="typed"),
    "ogbn-papers100M": OgbSet(
        "nodeproppred", "papers100M-bin", "time", "acc", classes=172, directed=True, layout="binary"
    ),
    "ogbg-molhiv": _molecules("hiv"),
    "ogbg-molpcba": _molecules("pcba", "ap", 128),
    "ogbg-molbace": _molecules("bace"),
    "ogbg-molbbbp": _molecules("bbbp"),
    "ogbg-molchembl": _molecules("chembl", targets=1310),
    "ogbg-molclintox": _molecules("clintox", targets=2),
    "ogbg-molesol": _molecules("esol", "rmse"),
    "ogbg-molfreesolv": _molecules("freesolv", "rmse"),
    "ogbg-mollipo": _molecules("lipophilicity", "rmse"),
    "ogbg-molmuv": _molecules("muv", "ap", 17),
    "ogbg-molsider": _molecules("sider", targets=27),
    "ogbg-moltox21": _molecules("tox21", targets=12),
    "ogbg-moltoxcast": _molecules("toxcast", targets=617),
    "ogbl-ddi": OgbSet("linkproppred", "ddi", "target", "hits@20"),
}
# Those with one type of node, which can be read in blocks.
NODE_SETS = tuple(name for name, facts in SETS.items() if facts.family == "nodeproppred" and facts.layout != "typed")
