import argparse
import sys
from collections import Counter

from differential import harness

parser = argparse.ArgumentParser("python -m differential", description="Runs draws of the differential test.")
parser.add_argument("first", type=int, help="The first seed.")
parser.add_argument("count", type=int, nargs="?", default=1, help="How many seeds to run.")
parser.add_argument("--no-shrink", action="store_true", help="Print a wrong draw as it was drawn.")
parser.add_argument("--verbose", action="store_true", help="Print every draw.")
options = parser.parse_args()
seeds = range(options.first, options.first + options.count)
verdicts = harness.run(seeds, shrinks=not options.no_shrink, verbose=options.verbose).values()
counts = Counter(verdict.kind for verdict in verdicts)
alarms = sum(verdict.kind == "exact" and bool(verdict.why) for verdict in verdicts)
print(", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "announced", "wrong", "invalid")), end=". ")
print(f"Of the exact ones, {alarms} were called inexact.")
sys.exit(bool(counts["wrong"]))
