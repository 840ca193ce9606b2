"""`pyg-ext run`, and what `install` does at imports and in child processes."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from pyg_ext.dropin.process.table import Row, table
from pyg_ext.dropin.report import Outcome
from tests import commands
from tests.manual import CHECKOUT

RUN = ("-m", "pyg_ext", "run")


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder with these files."""

    def run(*arguments, given="", status=0, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        path = os.pathsep.join([str(CHECKOUT), str(tmp_path), os.environ.get("PYTHONPATH", str(CHECKOUT))])
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, input=given, capture_output=True, text=True)
        assert status in (None, done.returncode), done.stderr
        return done.returncode, done.stdout, done.stderr

    return run


OBSERVER = """
    import atexit, sys
    import sitecustomize
    print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sorted(globals()), sys.path, input())
    print(sys.modules["__main__"].__dict__ is globals(), "torch" in sys.modules, sitecustomize.MARK, file=sys.stderr)
    atexit.register(print, "the end")
    def fail():
        raise ValueError("as in stock")
    fail()
"""


@pytest.mark.parametrize("start", [["script.py"], ["-m", "script"]])
def test_a_script_keeps_its_arguments_output_and_traceback(python, start):
    arguments = [*start, "--help", "-m", "--", "--report", "two words", ""]
    expected = python(*arguments, given="typed", status=1, script=OBSERVER, sitecustomize="MARK = 'its own'")
    assert "True False its own" in expected[2]
    assert python(*RUN, *arguments, given="typed", status=1) == expected


ENDS = {"import sys; sys.exit(7)": 7, "raise SystemExit('why')": 1, "def (": 1}
if os.name == "posix":
    ENDS |= {"raise KeyboardInterrupt": -signal.SIGINT, "import os; os.kill(os.getpid(), 15)": -signal.SIGTERM}


@pytest.mark.parametrize("script", ENDS)
def test_a_script_keeps_its_exit_status(python, script):
    assert python(*RUN, "script.py", script=script, status=ENDS[script]) == python("script.py", status=None)


def test_unbuffered_output_survives_a_sudden_end(python, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert python("-u", *RUN, "script.py", script="import os; print('step 1'); os._exit(0)")[1] == "step 1\n"


def test_a_script_that_is_missing(python):
    assert "can't open file" in python(*RUN, "missing.py", status=2)[2]


def test_called_from_python_it_leaves_the_process_alive(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(3)")
    commands.run("run", str(tmp_path / "script.py"), status=3)


def test_children_of_another_environment_and_after_uninstall_are_left_alone(python):
    script = """
        import os, subprocess, sys
        import pyg_ext
        def child(**variables):
            program = "import sys; print('pyg_ext' in sys.modules)"
            subprocess.run([sys.executable, "-c", program], env=os.environ | variables)
        pyg_ext.install()
        child()
        child(PYG_EXT_PREFIX="elsewhere")
        pyg_ext.uninstall()
        child()
    """
    assert python("script.py", script=script)[1:] == ("True\nFalse\nFalse\n", "")


def test_a_torch_scatter_that_works_is_never_replaced(python):
    script = "import torch_scatter; print(torch_scatter.MARK, torch_scatter.__loader__.name)"
    _, out, _ = python(*RUN, "script.py", script=script, torch_scatter="MARK = 'real'")
    assert out == "real torch_scatter\n"


SCATTERING = """
    import sys, warnings
    from importlib.machinery import PathFinder
    warnings.simplefilter("ignore")
    if sys.argv[1] == "absent":
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *rest: None if name == "torch_scatter" else find(name, *rest)
        import torch_geometric
    from torch_scatter.composite import scatter_softmax
    import pyg_ext, torch, torch_geometric, torch_scatter
    assert torch_scatter is pyg_ext.scatter and scatter_softmax is pyg_ext.scatter.scatter_softmax

    assert not torch_geometric.typing.WITH_TORCH_SCATTER
    for scatter, shares in [(torch_geometric.utils.scatter, [0.5, 0.5]), (torch_scatter.scatter, [0, 1])]:
        ties = torch.ones(2, requires_grad=True)
        scatter(ties, torch.tensor([0, 0]), reduce="max").backward()
        assert sorted(ties.grad.tolist()) == shares

    class Layer(torch.nn.Module):
        def forward(self, x, source, target):
            return torch_scatter.scatter(x[source], target, 0, dim_size=len(x))
    layer, x, (source, target) = Layer(), torch.randn(1000, 16), torch.randint(1000, (2, 1 << 17))
    torch.testing.assert_close(layer(x, source, target), (0 * x).index_add(0, target, x[source]), atol=1e-3, rtol=0)
    print(pyg_ext.report(layer))

    pyg_ext.uninstall()
    assert not [name for name in sys.modules if name.startswith("torch_scatter")]
    try:
        import torch_scatter
    except (ImportError, OSError) as error:
        print(type(error).__name__)
"""


@pytest.mark.parametrize(
    ("real", "error"), [("broken", "OSError"), pytest.param("absent", "ModuleNotFoundError", marks=pytest.mark.slow)]
)
def test_torch_scatter_is_served_to_the_script_and_not_to_pyg(python, real, error):
    _, out, _ = python(*RUN, "script.py", real, script=SCATTERING, torch_scatter="raise OSError('undefined symbol')")
    assert out.splitlines() == ["(the model) (Layer): fused sum of width 16", error]


TRAINING = """
    import sys
    import torch
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import GraphConv, MessagePassing

    class Sorting(MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)
        def message(self, x_j):
            return x_j.sort(1).values

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = GraphConv(16, 16), Sorting()
        def forward(self, x, edge_index):
            return self.second(self.first(x, edge_index), edge_index)

    def graph(edges):
        return Data(x=torch.randn(1000, 16), edge_index=torch.randint(1000, (2, edges)))

    def work(label):
        model, batch = Net(), next(iter(NeighborLoader(graph(2000), [2])))
        model(batch.x, batch.edge_index)
        sys.stdout.write(f"{label} {type(model.first).__module__.partition('.')[0]}\\n")
        sys.stdout.flush()
"""


def test_the_report(python):
    script = """
        from training import Net, graph
        def main():
            model, data = Net(), graph(1 << 17)
            for _ in range(3):
                model(data.x, data.edge_index)
            model(data.x[:4], data.edge_index[:, :9] % 4)
        main()
        raise SystemExit(4)
    """
    _, out, err = python(*RUN, "--report", "script.py", script=script, training=TRAINING, status=4)
    assert out == ""
    assert re.search(r"^Net\.first +GraphConv +4 +\d+\.\d\d +\d+%  in 3 calls$", err, re.MULTILINE)
    assert re.search(r"^Net\.second +Sorting +4 ", err, re.MULTILINE)
    assert re.search(r"^Net +Net +4 .* passes no messages$", err, re.MULTILINE)
    assert re.search(r"- Net\.second: 'sort' at .*training\.py:12 needs .*\n  Apply it to the nodes", err)


def test_the_table_stays_short():
    rows = [Row(f"Net.convs.{index}", "Conv") for index in range(40)]
    for index, row in enumerate(rows):
        for seconds in (9, 0.001 * (index + 1), 0.001 * (index + 1)):
            row.add(seconds, Outcome("", "", (), ("decomposed_layers is above 1",)))
    assert table([]) == "pyg_ext: this process called no graph layer."
    lines = table(rows).splitlines()
    assert lines[2].split() == ["Net.convs.39", "Conv", "3", "40.00", "5%", "no"]
    assert lines[14:] == [
        "and 28 more, with 50% of the time",
        "",
        "Not fused, and what to change:",
        "- Net.convs.39 and 39 more: decomposed_layers is above 1.",
        "  Leave decomposed_layers at 1: a fused layer stores no messages.",
    ]


@pytest.mark.slow
def test_spawned_workers_of_a_script_that_installs_late(python):
    script = """
        import torch
        from training import work
        if __name__ == "__main__":
            import pyg_ext
            pyg_ext.install()
            list(torch.utils.data.DataLoader(
                ["worker"], None, collate_fn=work, num_workers=1, multiprocessing_context="spawn"
            ))
    """
    assert python("script.py", script=script, training=TRAINING)[1] == "worker pyg_ext\n"


@pytest.mark.slow
@pytest.mark.parametrize("order", ["outside", "inside"])
def test_torchrun(python, order):
    script = "import os, training; training.work(os.environ['RANK'])"
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    if order == "outside":
        arguments, expected = (*RUN, "--report", *torchrun, "--nproc-per-node=2"), ["0 pyg_ext", "1 pyg_ext"]
    else:
        arguments, expected = (*torchrun, "--nproc-per-node=1", *RUN, "--report"), ["0 pyg_ext"]
    _, out, err = python(*arguments, "script.py", script=script, training=TRAINING)
    assert sorted(out.splitlines()) == expected
    assert err.count("forward time by layer") == 1


LIGHTNING = """
    import sys
    import pytorch_lightning as lightning
    import torch
    from torch_geometric.loader import NeighborLoader
    from training import Net, graph

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()
        def training_step(self, batch, index):
            return self.net(batch.x, batch.edge_index).square().mean()
        def predict_step(self, batch):
            return self.net(batch.x, batch.edge_index)[: batch.batch_size]
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    torch.manual_seed(0)
    model, loader = Module(), NeighborLoader(graph(2000), [2], batch_size=250)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader)
    rows = sum(map(len, trainer.predict(model, loader)))
    Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    sys.stdout.write(f"{trainer.global_rank} {rows} {type(model.net.first).__module__.partition('.')[0]}\\n")
"""


@pytest.mark.slow
def test_lightning_which_starts_the_script_again_for_each_rank(python, monkeypatch):
    if importlib.util.find_spec("pytorch_lightning") is None:
        pytest.skip("needs pytorch-lightning")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    _, out, err = python(*RUN, "--report", "script.py", script=LIGHTNING, training=TRAINING)
    assert sorted(out.splitlines()) == ["0 500 pyg_ext", "1 500 pyg_ext"]
    assert err.count("forward time by layer") == 1
