"""Times every op beside the installed peers and plain PyTorch."""

import argparse
import dataclasses
import json
import platform
import re
from pathlib import Path

import torch

import torch_pcops
from benchmarks import report, timing, workloads
from benchmarks.measure import measure
from benchmarks.rows import all_rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="?", default="", type=re.compile, help="a regular expression on case names")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--threads", type=int, default=torch.get_num_threads(), help="for every CPU contender")
    add("--scans", type=Path, help="a folder with semantickitti.bin and scannet.bin")
    add("--extra", action="store_true", help="also run the sweeps and scaling checks")
    add("--no-peers", action="store_true", help="time torch_pcops alone")
    add("--seconds", type=float, default=0.2, help="time spent on each figure")
    add("--out", type=Path, help="a folder for the table, the JSON and the chart")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    torch.set_num_threads(args.threads)
    workloads.scan_folder = args.scans
    rows = [row for row in all_rows(device) if args.filter.search(row.name)]
    rows = [row for row in rows if args.extra or not row.extra]
    if not rows:
        raise SystemExit(f"no case matches {args.filter.pattern!r}")

    build = torch_pcops.build_info()
    cpu = f"{platform.machine()} {build['isa']}, {args.threads} threads"
    machine = torch.cuda.get_device_name() if args.device == "cuda" else cpu
    data = "real scans" if args.scans else "generated scans (pass --scans for real ones)"
    ceilings = timing.ceilings(device)
    lines = [
        f"{machine}; PyTorch {torch.__version__}; {data}; copy {ceilings[0] / 1e6:.0f} GB/s, "
        f"GEMM {ceilings[1] / 1e9:.3g} TFLOP/s. Median milliseconds.\n",
        report.HEADER,
    ]
    print(*lines, sep="\n")
    results = []
    for row in rows:
        results.append(measure(row, device, ceilings, args.seconds, not args.no_peers))
        lines.append(report.table_row(results[-1]))
        print(lines[-1], flush=True)
    torch_pcops.check_errors()

    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        stem = args.out / args.device
        stem.with_suffix(".md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        figures = [dataclasses.asdict(result) for result in results]
        record = {"setup": lines[0].strip(), "build": build, "results": figures}
        stem.with_suffix(".json").write_text(json.dumps(record, indent=1), encoding="utf-8")
        report.save_chart(results, machine, stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
