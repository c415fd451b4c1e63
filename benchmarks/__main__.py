"""Runs one benchmark on generated data, and prints its table as Markdown. Leave the machine idle meanwhile."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import device, paths, throughput, training
from benchmarks.data import WORKLOADS

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("mode", nargs="?", default="peers", choices=("peers", "training", "paths", "device"))
parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--scale", type=float, default=1.0, help="the amount of data")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--data", type=Path, help="keep the generated data here, to use it again")
parser.add_argument("--chart", type=Path, help="peers: draw the table into this file")
parser.add_argument("--device", default="cuda", help="device: where the batches arrive")
args = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    root = (args.data or Path(scratch)).resolve()
    root.mkdir(parents=True, exist_ok=True)
    if args.mode == "peers":
        rates = throughput.measure(args.only, root, args.scale, args.rounds)
        print(throughput.report(rates))
        if args.chart:
            throughput.chart(rates, args.chart)
    elif args.mode == "training":
        print(training.run(args.only, root, args.scale, args.rounds))
    elif args.mode == "paths":
        print(paths.run(args.only, root, args.scale))
    else:
        print(device.run(args.only, root, args.scale, args.rounds, args.device))
