"""Will this driver fail to finish a race in the next 30 days? RelBench's task `driver-dnf` (Robinson et al. 2024).

    python -m experiments.formula1 formula1.zip --out formula1.json

The archive holds Ergast's tables as CSV files. Each row is a node, each foreign key an edge, and a prediction samples
only rows that are no later than its own date.
"""

from copy import deepcopy
from pathlib import Path
from statistics import mean

import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

from experiments.tables import arguments, read_table
from pyg_ext.cli.errors import reporting
from pyg_ext.loader import NeighborLoader
from pyg_ext.nn import SAGEConv
from pyg_ext.training.runs.files import write_json
from pyg_ext.training.runs.folder import environment

DAY = 86_400
WINDOW, VALID_FROM, TEST_FROM = 30 * DAY, *(int(pd.Timestamp(year).timestamp()) for year in ("2005", "2010"))
WIDTH, FANOUT, RATE = 64, [16, 1], 0.002
# The tables within two hops of a driver, with their features, and the table that each key names.
FEATURES = {
    "drivers": [],
    "constructors": [],
    "races": ["round"],
    "results": ["grid", "positionOrder", "points", "laps", "finished", "classified"],
    "driver_standings": ["points", "position", "wins"],
    "qualifying": ["position"],
}
KEYS = {"driverId": "drivers", "constructorId": "constructors", "raceId": "races"}


def read(path: Path) -> dict[str, pd.DataFrame]:
    """The tables, with a `time` in seconds: a driver's birth, or the start of the row's race."""
    tables = {name: read_table(path, f"{name}.csv") for name in FEATURES}
    drivers, races, results = tables["drivers"], tables["races"], tables["results"]
    start = races.date + " " + races.time.astype("string").fillna("00:00:00")
    drivers["time"], races["time"] = seconds(drivers.dob), seconds(start)
    for name, early in {"results": 0, "driver_standings": 0, "qualifying": DAY}.items():
        tables[name]["time"] = tables[name].raceId.map(races.set_index("raceId").time) - early
    results["finished"], results["classified"] = results.statusId == 1, results.position.notna()
    return tables


def seconds(dates: pd.Series) -> pd.Series:
    return (pd.to_datetime(dates, format="ISO8601") - pd.Timestamp(0)) // pd.Timedelta(seconds=1)


def graph(tables: dict[str, pd.DataFrame]) -> HeteroData:
    data = HeteroData()
    for name, table in tables.items():
        x = table[FEATURES[name]].astype(float)
        if "time" in table:
            data[name].time, past = torch.tensor(table.time.to_numpy("int64")), x[table.time <= VALID_FROM]
            x = ((x - past.mean()) / past.std()).fillna(0).clip(-3, 3)  # Later rules give far more points.
        data[name].x = torch.tensor(x.to_numpy("float32"))
        for key, other in KEYS.items():
            if key in table and other != name:
                rows = torch.tensor(pd.Index(tables[other][key]).get_indexer(table[key]))
                data[name, key, other].edge_index = torch.stack([torch.arange(len(rows)), rows])
    return ToUndirected()(data)


def questions(tables: dict[str, pd.DataFrame]) -> dict[str, Tensor]:
    """For each split, the rows driver, time and label: everyone who races in the 30 days after one of its dates."""
    results, drivers = tables["results"], pd.Index(tables["drivers"].driverId)
    dates = {
        "train": range(VALID_FROM - WINDOW, int(results.time.min()) - 1, -WINDOW),
        "valid": range(VALID_FROM, TEST_FROM, WINDOW)[:40],
        "test": range(TEST_FROM, int(results.time.max()) - WINDOW + 1, WINDOW)[:40],
    }

    def rows(time: int) -> list[tuple[int, int, int]]:
        finished = results[results.time.between(time + 1, time + WINDOW)].groupby("driverId").finished.all()
        return [(drivers.get_loc(driver), time, int(not always)) for driver, always in finished.items()]

    return {part: torch.tensor([row for time in times for row in rows(time)]).t() for part, times in dates.items()}


class Model(nn.Module):
    """Two layers with a `SAGEConv` for each relation. A row's input has its age at the date of the question."""

    def __init__(self, data: HeteroData) -> None:
        super().__init__()
        widths = {name: data[name].x.size(1) + 2 for name in data.node_types}
        self.encoders = nn.ModuleDict({name: nn.Linear(width, WIDTH) for name, width in widths.items()})
        into_drivers = [relation for relation in data.edge_types if relation[2] == "drivers"]
        near = {"drivers", *(source for source, _, _ in into_drivers)}
        self.layers = [relation for relation in data.edge_types if relation[2] in near], into_drivers
        self.convs = nn.ModuleList(nn.ModuleList(SAGEConv(WIDTH, WIDTH) for _ in layer) for layer in self.layers)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, batch: HeteroData) -> Tensor:
        now, x = batch["drivers"].seed_time, {}
        for name, store in batch.node_items():
            years = (now[store.batch] - store.time) / (365 * DAY) if "time" in store else torch.zeros(len(store.x))
            x[name] = self.encoders[name](torch.column_stack([store.x, years / 10, (years + 0.02).log() / 2])).relu()
        for relations, convs in zip(self.layers, self.convs, strict=True):
            sums = {}
            for (source, key, target), conv in zip(relations, convs, strict=True):
                sums[target] = sums.get(target, 0) + conv((x[source], x[target]), batch[source, key, target].edge_index)
            x = {name: F.layer_norm(rows, [WIDTH]).relu() for name, rows in sums.items()}
        return self.head(x["drivers"][: len(now)]).view(-1)


def loader(data: HeteroData, drivers: Tensor, time: Tensor, shuffle: bool = False) -> NeighborLoader:
    options = {"time_attr": "time", "temporal_strategy": "last", "batch_size": 512, "shuffle": shuffle}
    return NeighborLoader(data, FANOUT, input_nodes=("drivers", drivers), input_time=time, **options)


@torch.no_grad()
def score(model: Model, data: HeteroData, asked: Tensor, until: int | None = None) -> float:
    """ROC-AUC. With `until`, no prediction sees a row that is later than that."""
    drivers, time, labels = asked
    batches = loader(data, drivers, time if until is None else time.clamp(max=until))
    return float(roc_auc_score(labels, torch.cat([model(batch) for batch in batches])))


def train(data: HeteroData, asked: dict[str, Tensor], seed: int, epochs: int) -> tuple[Model, int]:
    """The model of the epoch with the best validation score, and that epoch."""
    torch.manual_seed(seed)
    model, (drivers, time, labels), kept = Model(data), asked["train"], []
    optimizer, batches = torch.optim.Adam(model.parameters(), RATE), loader(data, drivers, time, shuffle=True)
    for epoch in range(1, epochs + 1):
        for batch in batches:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(batch), labels[batch["drivers"].input_id].float()).backward()
            optimizer.step()
        kept.append((score(model, data, asked["valid"]), epoch, deepcopy(model)))
        print(f"seed {seed}, epoch {epoch}: valid {kept[-1][0]:.4f}", flush=True)
    _, epoch, model = max(kept)
    return model, epoch


@reporting()
def main() -> None:
    args = arguments(__doc__, seeds=5, epochs=5)
    tables = read(args.archive)
    data, asked, seeds = graph(tables), questions(tables), []
    for seed in range(args.seeds):
        model, epoch = train(data, asked, seed, args.epochs)
        scores = {part: score(model, data, asked[part]) for part in ("valid", "test")}
        scores["test_with_rows_until_2010"] = score(model, data, asked["test"], until=TEST_FROM)
        seeds.append({"seed": seed, "best_epoch": epoch, **scores})
    means = {name: mean(seed[name] for seed in seeds) for name in scores}
    sizes = {part: rows.size(1) for part, rows in asked.items()}
    write_json(
        args.out, {"metric": "ROC-AUC", "mean": means, "seeds": seeds, "questions": sizes, "environment": environment()}
    )
    print(means)


if __name__ == "__main__":
    main()
