"""Side-by-side benchmarks: `python tools/benchmark.py --help`. docs/performance.md has the method and results."""

import sys
from importlib import import_module
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).parents[1]))

BENCHMARKS = ["reading", "packing", "training", "prediction", "networks", "exports", "commands"]


class Benchmarks(click.Group):
    def list_commands(self, ctx):
        return BENCHMARKS

    def get_command(self, ctx, cmd_name):
        return import_module(f"tools.benchmarks.{cmd_name}").command if cmd_name in BENCHMARKS else None


if __name__ == "__main__":
    Benchmarks(help="Time torchcorn beside its peers, alternating in one run.")()
