"""The command line: ``python -m torch_pcops {info,demo,run}``."""

import argparse
import sys
from pathlib import Path

import torch

import torch_pcops


def _gpu_status() -> str:
    if torch.version.hip:
        return "not usable: this PyTorch is for ROCm, and the kernels need an NVIDIA GPU"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "not usable: this PyTorch was built without CUDA"
        return "not usable: PyTorch sees no GPU; check the driver with nvidia-smi"
    name = "{} (compute capability {}.{})".format(
        torch.cuda.get_device_name(), *torch.cuda.get_device_capability()
    )
    try:
        index = torch.zeros(1, dtype=torch.int64, device="cuda")
        torch_pcops.crosscheck(index, index)
        torch_pcops.check_errors()
    except RuntimeError as error:
        return f"not usable: {name}: {error}"
    return f"usable: {name}"


def _print_info() -> None:
    build = torch_pcops.build_info()
    architectures = ", ".join(build["cuda_architectures"])
    print(f"torch_pcops  {build['version']}")
    print(f"PyTorch      {torch.__version__}")
    print(f"Python       {sys.version.split()[0]}")
    print(f"CPU          {build['isa']} (available: {', '.join(build['available_isas'])})")
    print("CUDA        ", f"{build['cuda']} for {architectures}" if build["cuda"] else "not built")
    print(f"GPU          {_gpu_status()}")


def _main(argv: list[str]) -> None:
    if argv[:1] == ["run"]:  # the rest belongs to the script, whatever it looks like
        from torch_pcops.compat._hook.run import main

        main(argv[1:])
        return
    parser = argparse.ArgumentParser(prog="python -m torch_pcops", description=torch_pcops.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, and whether the GPU is usable")
    commands.add_parser("run", help="run SCRIPT [ARGS] with the old extensions' names importable")
    demo = commands.add_parser("demo", help="take a stereo pair through the ops, to a volume")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    demo.add_argument("--out", type=Path, default=Path("demo.png"), help="the picture to save")
    args = parser.parse_args(argv)
    if args.command == "info":
        _print_info()
        return

    gpu = _gpu_status()
    if args.device == "cuda" and not gpu.startswith("usable"):
        demo.error(f"the GPU is {gpu}")
    if not args.out.parent.is_dir():
        demo.error(f"--out: there is no folder {args.out.parent}")
    try:
        from torch_pcops._demo import run
    except ModuleNotFoundError as error:
        demo.error(f"{error}: run `pip install 'torch_pcops[demo]'`")
    run(torch.device(args.device or ("cuda" if gpu.startswith("usable") else "cpu")), args.out)


if __name__ == "__main__":
    _main(sys.argv[1:])
