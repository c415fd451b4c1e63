"""Runs one benchmark on generated data, and prints its table as Markdown. Leave the machine idle meanwhile.

tuned:       against peers that are given decoded frames and tuned NumPy, like for like
usual:       against peers that are written as their own examples are
interfaces:  set-up, a plain loop, a Trainer, dataset() and the command
training:    how long each reference model waits for its data
device:      batches arriving on an accelerator
prepare:     only writes the data and the peers' copies of it into --data, which needs no idle machine
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import device, interfaces, throughput, training
from benchmarks.data import WORKLOADS
from benchmarks.measure import isolated
from benchmarks.peers import PEERS

MODES = ("tuned", "usual", "interfaces", "training", "device", "prepare")

parser = argparse.ArgumentParser(
    "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("mode", nargs="?", default="tuned", choices=MODES)
parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="of those that are installed")
parser.add_argument("--scale", type=float, default=1.0, help="the amount of data")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--seconds", type=float, default=0.25, help="the least length of a measurement, and of its warm-up")
parser.add_argument("--data", type=Path, help="keep the generated data here, to use it again")
parser.add_argument("--chart", type=Path, help="tuned: draw the table into this file")
parser.add_argument("--cold", action="store_true", help="interfaces: also time an epoch from a cold page cache")
parser.add_argument("--device", default="cuda", help="device: where the batches arrive")
args = parser.parse_args()

peers = throughput.installed([peer for peer in args.peers if args.mode != "tuned" or peer in throughput.TUNABLE])
if not peers:
    parser.error(f"none of these peers is installed and can take part in {args.mode}")
scales = [args.scale / 10, args.scale]

with tempfile.TemporaryDirectory() as scratch:
    root = (args.data or Path(scratch)).resolve()
    root.mkdir(parents=True, exist_ok=True)
    if args.mode in ("tuned", "usual"):
        rates = throughput.measure(args.only, root, args.scale, args.mode == "tuned", peers, args.rounds, args.seconds)
        print(throughput.report(rates))
        if args.chart:
            throughput.chart(rates, args.chart)
    elif args.mode == "interfaces":
        print(
            interfaces.run([name for name in args.only if name != "ugc-packed"], root, scales, args.seconds, args.cold)
        )
    elif args.mode == "training":
        print(training.run(args.only, root, args.scale, args.rounds))
    elif args.mode == "device":
        print(device.run(args.only, root, args.scale, args.rounds, args.device))
    else:
        for name in args.only:
            WORKLOADS[name].folder(root, scales[0])
            isolated(throughput.prepare, name, root, args.scale, True)
            isolated(throughput.prepare, name, root, args.scale, False, peers)
