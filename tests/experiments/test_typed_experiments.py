"""The scripts on typed graphs and on papers100M's layout, on generated files."""

import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from experiments import formula1, movielens, papers100m


def write_archive(path, tables):
    with zipfile.ZipFile(path, "w") as archive:
        for name, table in tables.items():
            archive.writestr(f"folder/{name}.csv", table.to_csv(index=False, na_rep=r"\N"))
    return path


def racing(seed_after_2010=0):
    """Six drivers in a race every 20 days. The first never finishes, and the second always does."""
    dates = pd.date_range("2003-06-01", "2011-06-01", freq="20D")
    races = pd.DataFrame({"raceId": range(len(dates), 0, -1), "round": dates.month, "date": dates, "time": None})
    rows = races[["raceId"]].merge(pd.DataFrame({"driverId": range(10, 16), "constructorId": [7, 8] * 3}), how="cross")
    later = np.repeat(dates > "2010-01-01", 6)
    for number, name in enumerate(["grid", "position", "positionOrder", "points", "laps", "wins", "statusId"]):
        early, late = (np.random.default_rng([number, seed]).integers(1, 3, len(rows)) for seed in (0, seed_after_2010))
        rows[name] = np.where(later, late, early)
    rows["statusId"] = rows.driverId.map({10: 4, 11: 1}).fillna(rows.statusId)
    return {
        "drivers": pd.DataFrame({"driverId": range(15, 9, -1), "dob": "1980-01-01"}),
        "constructors": pd.DataFrame({"constructorId": [7, 8]}),
        "races": races,
        **dict.fromkeys(["results", "qualifying", "driver_standings"], rows),
    }


def rating(count=600):
    """Each of 12 users rates 50 of 60 films, and some ratings share a second."""
    random = np.random.default_rng(0)
    films = np.concatenate([random.permutation(60)[: count // 12] for _ in range(12)])
    ratings = {"userId": np.arange(12).repeat(count // 12), "movieId": 3 * films, "rating": 4.0}
    return {
        "ratings": pd.DataFrame(ratings | {"timestamp": random.integers(400, size=count)}),
        "movies": pd.DataFrame({"movieId": 3 * np.arange(60), "genres": ["Drama|War", "Comedy"] * 30}),
    }


def run(script, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script.__name__, *arguments.split(), "--out", str(tmp_path / "out.json")])
    script.main()
    return json.loads((tmp_path / "out.json").read_text())


def test_a_race_is_asked_about_in_the_30_days_before_it(tmp_path):
    tables = racing()
    asked = formula1.questions(formula1.read(write_archive(tmp_path / "f1.zip", tables)))
    results = tables["results"].merge(tables["races"], on="raceId")
    for driver, time, label in torch.cat([rows[:, ::17] for rows in asked.values()], dim=1).t().tolist():
        days = (results.date - pd.Timestamp(time, unit="s")).dt.days
        assert label == (results.statusId[(results.driverId == 15 - driver) & (days > 0) & (days <= 30)] != 1).any()
    train, valid, test = (rows[1] for rows in asked.values())
    assert train.max() + formula1.WINDOW == valid.min() < valid.max() + formula1.WINDOW <= test.min()
    assert [str(pd.Timestamp(int(time.min()), unit="s").date()) for time in (valid, test)] == [
        "2005-01-01",
        "2010-01-01",
    ]


def test_later_races_change_no_prediction(tmp_path):
    graphs = [formula1.graph(formula1.read(write_archive(tmp_path / "f1.zip", racing(seed)))) for seed in (0, 1)]
    model, time = formula1.Model(graphs[0]), torch.tensor([0, 90 * formula1.DAY]).repeat(6) + formula1.TEST_FROM
    first, second = (model(*formula1.loader(data, torch.arange(12) // 2, time)) for data in graphs)
    assert (first == second).tolist() == [True, False] * 6


def test_a_history_has_the_latest_ratings_before_the_question(tmp_path):
    data = movielens.read(write_archive(tmp_path / "ml.zip", rating()))
    time, users = data[movielens.RATED].time, data[movielens.RATED].edge_index[1]
    for some, batch in movielens.batches(data, torch.arange(600), shuffle=True):
        edges = batch[movielens.RATED]
        for place, asked in enumerate(some):
            earlier = time[(users == users[asked]) & (time < time[asked])][-movielens.HISTORY :]
            assert sorted(edges.time[edges.edge_index[1] == place].tolist()) == earlier.tolist()
    train, valid, test = (time[part] for part in movielens.split(data).values())
    assert train.max() < valid.min() <= valid.max() < test.min()


def test_recall_and_popularity_are_those_of_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(movielens, "TOP", 5)
    data, hits = movielens.read(write_archive(tmp_path / "ml.zip", rating())), 0
    ratings = [*zip(*data[movielens.RATED].edge_index.tolist(), data[movielens.RATED].time.tolist(), strict=True)]
    for film, user, now in ratings:
        known = [each for each, _, time in ratings if time < now]
        candidates = set(known) - {each for each, who, time in ratings if who == user and time < now}
        hits += film in sorted(candidates, key=lambda each: (known.count(each), each))[-5:]

    def without_ties(batch):
        return movielens.popularity(data, batch) + torch.arange(60) / 100

    assert movielens.recall(without_ties, data, torch.arange(600)) == hits / 600 > 0


@pytest.mark.parametrize(("script", "tables"), [(formula1, racing), (movielens, rating)])
def test_the_script_runs(script, tables, tmp_path, monkeypatch):
    archive = write_archive(tmp_path / "tables.zip", tables())
    result = run(script, f"{archive} --seeds 1 --epochs 2", tmp_path, monkeypatch)
    assert 0.55 < result["mean"]["test"] == result["seeds"][0]["test"] <= 1


@pytest.mark.parametrize("script", [formula1, movielens])
def test_another_archive_is_named(script, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(script, str(write_archive(tmp_path / "other.zip", {})), tmp_path, monkeypatch)
    assert "other.zip: it has 0 files of that name" in capsys.readouterr().err


def test_the_real_tables_give_relbenchs_questions():
    if not (path := Path(os.environ.get("PYG_EXT_DATA", "datasets"), "other/formula1.zip")).exists():
        pytest.skip("needs other/formula1.zip under PYG_EXT_DATA")
    assert [rows.size(1) for rows in formula1.questions(formula1.read(path)).values()] == [11_411, 566, 702]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA")
def test_two_ranks_train_on_papers100ms_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    result = run(papers100m, "--num-nodes 300 --num-edges 3000 --split 50 10 10", tmp_path, monkeypatch)
    assert [1e8 < rank["allocated_bytes"] < 2.5e9 for rank in result["ranks"]] == [True, True]
    assert result["summary"]["best_epoch"] == [1]
