"""The command line of `dev/test-sql`."""

import argparse
import os
import signal
import sys

from .cluster import ClusterError, start
from .running import Run


def main() -> int:
    """Runs the test, and gives the exit status."""
    parser = argparse.ArgumentParser(
        prog="dev/test-sql",
        description="Gives random queries to the binary that WEIRGATE names and to DuckDB, and compares the answers.",
    )
    add = parser.add_argument
    add("--queries", type=int, default=2000, metavar="N", help="how many queries to run (2000)")
    add("--seed", type=int, default=1, metavar="S", help="what the tables and the queries are made from (1)")
    add("--only", type=int, nargs="+", metavar="INDEX", help="replay these queries, and show them in both dialects")
    add("--kafka", action="store_true", help="run three nodes on a local broker, with two replicas of each table")
    add("--show", type=int, default=20, metavar="N", help="how many faults to print; all are counted (20)")
    add("--most-refused", type=float, default=15, metavar="PERCENT", help="fail if an engine refuses more (15)")
    arguments = parser.parse_args()
    binary = os.environ.get("WEIRGATE", "")
    if not os.access(binary, os.X_OK):
        parser.error(f"there is no binary at '{binary}'; build it, or set WEIRGATE")

    # The servers are stopped as the stack unwinds.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with start(binary, arguments.kafka) as cluster:
            run = Run(cluster, arguments.seed, arguments.show, verbose=bool(arguments.only))
            run.ask(sorted(arguments.only or range(arguments.queries)))
    except ClusterError as error:
        print(f"FAILED: {error}")
        return 1
    return 0 if run.report(100 if arguments.only else arguments.most_refused) else 1


if __name__ == "__main__":
    sys.exit(main())
