import collections
import importlib
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torch_pcops
from torch_pcops.compat._hook import finder

ROOT = Path(torch_pcops.__file__).parents[1]


@pytest.fixture
def write(tmp_path):
    def write_file(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return path

    return write_file


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports with the hook installed and nothing but `tmp_path` to compete, then undoes it."""

    def is_old(name):
        return name.split(".")[0] in {"repo", "pointnet2", "gridding", *finder.NAMES}

    def holds_original(folder):
        return any(next(Path(folder).glob(f"{name}*"), None) for name in finder.NAMES)

    for name in list(filter(is_old, sys.modules)):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(
        sys, "path", [str(tmp_path), *(p for p in sys.path if not holds_original(p))]
    )
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(finder._FINDER, "override", set())
    monkeypatch.setattr(finder._FINDER, "placeholders", set())
    monkeypatch.setattr(finder._FINDER, "torchsparse", finder._DEFAULT)
    torch_pcops.compat.install()
    yield importlib.import_module
    for name in list(filter(is_old, sys.modules)):
        del sys.modules[name]


def is_ours(module):
    return module.__name__.startswith("torch_pcops.compat.")


@pytest.mark.parametrize(
    "name",
    [
        *sorted(finder.NAMES - {k for k, ours in finder._MEMBERS.items() if k != ours}),
        "pointnet2_ops.pointnet2_utils",
        "torchsparse.nn.functional.conv",
        "torchsparse.utils.collate",
    ],
)
def test_an_old_name_is_our_module_itself(load, name):
    module = load(name)
    assert module is load(f"torch_pcops.compat.{name}")
    assert module.__spec__.name == f"torch_pcops.compat.{name}"


def test_deep_paths_and_old_pickles(load):
    assert load("pointnet2._ext") is load("pointnet2_ops._ext")
    assert load("torchsparse.nn.functional.devoxelize").calc_ti_weights
    assert load("torchsparse.nn.utils.kernel").get_kernel_offsets
    assert load("torchsparse.version").__version__ == "1.4.0"
    assert pickle.loads(b"ctorchsparse.nn.modules.norm\nBatchNorm\n.") is (
        load("torchsparse.nn").BatchNorm
    )
    for name in ("torchsparse.nothing", "mmcv_ops", "json.ext_cpu", "json._ext"):
        with pytest.raises(ModuleNotFoundError):
            load(name)


def test_the_default_torchsparse_says_once_which_it_is(load, caplog):
    load("torchsparse.nn")
    load("torchsparse.utils")
    assert [record.message[:35] for record in caplog.records] == [
        "torch_pcops serves torchsparse 1.4,"
    ]
    with pytest.raises(ValueError, match=r"1\.4 is imported already"):
        torch_pcops.compat.install(torchsparse="2.1")
    with pytest.raises(ValueError, match=r"torchsparse must be one of .*got 2\.1"):
        torch_pcops.compat.install(torchsparse=2.1)


def test_a_named_torchsparse_is_silent(load, caplog):
    torch_pcops.compat.install(torchsparse="1.4")
    torch_pcops.compat.install()
    assert load("torchsparse").__version__ == "1.4.0" and not caplog.records


@pytest.mark.parametrize(
    "code", ["import torchsparse.point_tensor", "from torchsparse.utils import sparse_collate_fn"]
)
def test_a_name_of_an_older_torchsparse_gets_a_remedy(load, code):
    with pytest.raises(ImportError, match=r"belongs to torchsparse 1\.2 and before: put"):
        exec(code)


def test_a_placeholder_imports_and_raises_when_called(load, write):
    write("repo/__init__.py", "import gridding.inner\nfrom . import emd, cubic")
    write("repo/cubic.py", "real = True")
    torch_pcops.compat.install(placeholders=["gridding", "emd", "cubic"])
    repo = load("repo")
    assert repo.cubic.real is True
    for module in (repo.gridding, repo.gridding.inner, repo.emd):
        with pytest.raises(NotImplementedError, match=rf"{module.__name__}\.forward was called"):
            module.forward(1)
    with pytest.raises(ValueError, match="placeholders must be names"):
        torch_pcops.compat.install(placeholders=["a b"])


def test_installing_twice_adds_one_hook(load):
    hooks = len(sys.meta_path)
    torch_pcops.compat.install()
    assert len(sys.meta_path) == hooks
    with pytest.raises(ValueError, match=r"override must name.*numpy"):
        torch_pcops.compat.install(override=["numpy"])


@pytest.mark.parametrize(
    "source",
    [
        "from . import ext_cpu as found",
        "from . import gather_points_ext as found",
        "from . import ext_cuda\nfound = ext_cuda\nnn = lambda a, b: ext_cuda.nn_cuda(a, b)",
        "from .knn_ext import knn_wrapper\nfrom . import knn_ext as found",
    ],
)
def test_a_package_gets_its_unbuilt_extension(load, write, source):
    write("repo/ops/__init__.py", source)
    assert is_ours(load("repo.ops").found)


def test_an_unrelated_optional_extension_stays_missing(load, write):
    write(
        "repo/__init__.py",
        """
        try:
            from . import ext_cuda
        except ImportError:
            ext_cuda = None
        blur = lambda image: ext_cuda.gaussian_blur(image)
        """,
    )
    assert load("repo").ext_cuda is None


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("chamfer.py", "chamfer"),
        ("chamfer/losses/l2.py", "chamfer"),
        ("knn_cuda/__init__.py", "knn_cuda"),
        ("repo/knn_ext.py", "repo.knn_ext"),
    ],
)
def test_a_module_that_python_finds_wins_unless_overridden(load, write, file, name):
    write(file)
    assert not is_ours(load(name))
    del sys.modules[name]
    torch_pcops.compat.install(override=[name.removeprefix("repo.")])
    assert is_ours(load(name))


def test_a_folder_of_sources_is_no_module(load, write):
    write("chamfer/setup.py"), write("chamfer/chamfer.cu")
    assert is_ours(load("chamfer"))


def test_an_original_package_runs_on_our_compiled_module(load, write, monkeypatch):
    write("torchsparse/__init__.py"), write("torchsparse/backend/hash.cu")
    write("torchsparse/utils.py", "from collections import Sequence")
    monkeypatch.setattr(collections, "Sequence", None, raising=False)
    del collections.Sequence
    assert not is_ours(load("torchsparse")) and is_ours(load("torchsparse.backend"))
    assert load("torchsparse.utils").Sequence is collections.abc.Sequence


def run(*args, options=()):
    command = [sys.executable, *options, "-m", "torch_pcops", "run", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_run_leaves_a_script_its_own_world(write, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write("site/sitecustomize.py", "OWN = 1").parent))
    script = write(
        "repo/train.py",
        """
        import importlib.util, sitecustomize, sys
        assert __name__ == "__main__" and "torch" not in sys.modules and sitecustomize.OWN
        assert __file__.startswith(sys.path[0]) and sys.flags.dont_write_bytecode
        print(sys.argv[1:], importlib.util.find_spec("chamfer").origin)
        sys.exit(3)
        """,
    )
    write("repo/chamfer.py")
    done = run("--override", "chamfer", script, "-m", "--help", "--", "a b", options=["-B"])
    assert done.stdout == "['-m', '--help', '--', 'a b'] torch_pcops.compat.chamfer\n", done.stderr
    assert done.returncode == 3


@pytest.mark.slow
def test_run_reaches_torchrun_and_spawned_workers(write):
    script = write(
        "train.py",
        """
        import torch
        from pointnet2_cuda import furthest_point_sampling_wrapper as sample

        def collate(clouds):
            idx = torch.zeros(1, 2, dtype=torch.int32)
            sample(1, 3, 2, clouds[0], torch.zeros(1, 3), idx)
            return idx.tolist()

        if __name__ == "__main__":
            clouds = [torch.arange(9.0).view(1, 3, 3)]
            options = dict(collate_fn=collate, num_workers=1, multiprocessing_context="spawn")
            print(*torch.utils.data.DataLoader(clouds, **options))
        """,
    )
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    done = run("-m", "torch.distributed.run", *rendezvous, script)
    assert done.stdout.strip() == "[[0, 2]]", done.stderr


@pytest.mark.parametrize("argv", [[], ["no_such_script.py"], ["--override", "numpy", "x.py"]])
def test_run_explains_a_bad_command_line(argv, capsys):
    from torch_pcops.compat._hook.run import main

    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "python -m torch_pcops run: error" in capsys.readouterr().err
