"""Which film will this user rate next? MovieLens (Harper and Konstan 2015), split by time.

    python -m experiments.movielens ml-latest-small.zip --out movielens.json

Every rating is a question, answered from the ratings before its second. The earliest 80% train, the next 10% validate
and the last 10% test. Recall at 20 is the share of questions whose film is among the 20 recommended.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import mean

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from experiments.tables import arguments, read_table
from pyg_ext.cli.errors import reporting
from pyg_ext.loader import NeighborLoader
from pyg_ext.nn import GATConv
from pyg_ext.training.runs.files import write_json
from pyg_ext.training.runs.folder import environment

RATED = "film", "rated_by", "user"
WIDTH, HISTORY, RATE, TOP = 64, 20, 0.005, 20


def read(path: Path) -> HeteroData:
    """Users and films, joined by the ratings in the order of time."""
    ratings = read_table(path, "ratings.csv").sort_values("timestamp", kind="stable")
    films, (users, names) = read_table(path, "movies.csv"), pd.factorize(ratings.userId)
    data = HeteroData()
    data["user"].num_nodes = len(names)
    data["film"].x = torch.tensor(films.genres.str.get_dummies("|").to_numpy("float32"))
    rated = pd.Index(films.movieId).get_indexer(ratings.movieId)
    data[RATED].edge_index = torch.stack([torch.tensor(rated), torch.tensor(users)])
    data[RATED].time = torch.tensor(ratings.timestamp.to_numpy("int64"))
    data[RATED].stars = torch.tensor(ratings.rating.to_numpy("float32"))
    return data


def split(data: HeteroData) -> dict[str, Tensor]:
    """The ratings of each part. No second is in two of them."""
    time = data[RATED].time
    cuts = torch.searchsorted(time, time[[len(time) * 8 // 10, len(time) * 9 // 10]])
    return dict(zip(("train", "valid", "test"), torch.arange(len(time)).tensor_split(cuts), strict=True))


class Model(nn.Module):
    """A user is attention over their latest films, by age and stars. So a user who is new needs no training."""

    def __init__(self, genres: Tensor) -> None:
        super().__init__()
        self.genres, self.by_genre = genres, nn.Linear(genres.size(1), WIDTH, bias=False)
        self.own = nn.Parameter(0.1 * torch.randn(len(genres), WIDTH))
        self.bias = nn.Parameter(torch.zeros(len(genres)))
        self.conv = GATConv(WIDTH, WIDTH // 2, heads=2, add_self_loops=False, edge_dim=2)

    def forward(self, batch: HeteroData) -> Tensor:
        """`[users, films]`"""
        films, edges, now = self.own + self.by_genre(self.genres), batch[RATED], batch["user"].seed_time
        about = torch.column_stack([(now[edges.edge_index[1]] - edges.time).log1p(), edges.stars - 3.5])
        sources = F.dropout(films.index_select(0, batch["film"].n_id), 0.3, self.training)
        return F.linear(self.conv((sources, None), edges.edge_index, about, (len(sources), len(now))), films, self.bias)


def batches(data: HeteroData, asked: Tensor, shuffle: bool = False) -> Iterator[tuple[Tensor, HeteroData]]:
    """Some of the ratings `asked`, and their users' histories. A seed sees its own time, hence the second less."""
    users, before = data[RATED].edge_index[1, asked], data[RATED].time[asked] - 1
    options = {"time_attr": "time", "temporal_strategy": "last", "batch_size": 512, "shuffle": shuffle}
    for batch in NeighborLoader(data, [HISTORY], input_nodes=("user", users), input_time=before, **options):
        yield asked[batch["user"].input_id], batch


def popularity(data: HeteroData, batch: HeteroData) -> Tensor:
    """How often each film has been rated by each seed's time."""
    known = torch.searchsorted(data[RATED].time, batch["user"].seed_time, right=True)
    films, start = data[RATED].edge_index[0], int(known.min())
    count = partial(torch.bincount, minlength=data["film"].num_nodes)
    return (count(films[:start]) + torch.stack([count(films[start:stop]) for stop in known.tolist()])).float()


def release(data: HeteroData) -> Tensor:
    """When each film was first rated. Until then it is no candidate: the list of films comes from the future."""
    never = torch.full((data["film"].num_nodes,), torch.iinfo(torch.int64).max)
    return never.scatter_reduce(0, data[RATED].edge_index[0], data[RATED].time, "amin")


@torch.no_grad()
def recall(recommend: Callable[[HeteroData], Tensor], data: HeteroData, asked: Tensor) -> float:
    """The candidates are the films that somebody has rated before, and this user has not."""
    (films, users), time, released, hits = data[RATED].edge_index, data[RATED].time, release(data), 0
    rated_at = torch.full((data["user"].num_nodes, len(released)), int(time.max())).index_put((users, films), time)
    for some, batch in batches(data, asked):
        now = time[some, None]
        top = recommend(batch).masked_fill((released >= now) | (rated_at[users[some]] < now), -torch.inf).topk(TOP)
        hits += int(((top.indices == films[some, None]) & top.values.isfinite()).sum())
    return hits / len(asked)


def train(data: HeteroData, parts: dict[str, Tensor], seed: int, epochs: int) -> tuple[Model, int]:
    """The model of the epoch with the best validation score, and that epoch."""
    torch.manual_seed(seed)
    films, time, released = data[RATED].edge_index[0], data[RATED].time, release(data)
    model, kept = Model(data["film"].x), []
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    for epoch in range(1, epochs + 1):
        model.train()
        for some, batch in batches(data, parts["train"], shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch).masked_fill_(released > time[some, None], -torch.inf), films[some]).backward()
            optimizer.step()
        kept.append((recall(model.eval(), data, parts["valid"]), epoch, deepcopy(model)))
        print(f"seed {seed}, epoch {epoch}: valid {kept[-1][0]:.4f}", flush=True)
    _, epoch, model = max(kept)
    return model, epoch


@reporting()
def main() -> None:
    args = arguments(__doc__, seeds=3, epochs=2)
    data, seeds = read(args.archive), []
    parts = split(data)

    def scores(recommend: Callable[[HeteroData], Tensor]) -> dict[str, float]:
        return {part: recall(recommend, data, parts[part]) for part in ("valid", "test")}

    for seed in range(args.seeds):
        model, epoch = train(data, parts, seed, args.epochs)
        seeds.append({"seed": seed, "best_epoch": epoch, **scores(model)})
    means = {part: mean(seed[part] for seed in seeds) for part in ("valid", "test")}
    result = {"metric": f"recall at {TOP}", "mean": means, "most_popular": scores(partial(popularity, data))}
    sizes = {part: len(ratings) for part, ratings in parts.items()}
    write_json(args.out, {**result, "seeds": seeds, "questions": sizes, "environment": environment()})
    print(result)


if __name__ == "__main__":
    main()
