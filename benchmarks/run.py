"""Time whole processes beside their baselines, and check that they give the same answers."""

import argparse
from pathlib import Path

from bench import Bench
from workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--gigabytes", type=float, default=1, help="the logs' size, which scales every workload"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the large runs are audited once")
    parser.add_argument(
        "--data", type=Path, default=Path(__file__).parent / "data", help="where logs are kept"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    for name in options.workloads or WORKLOADS:
        WORKLOADS[name](Bench(options))


if __name__ == "__main__":
    main()
