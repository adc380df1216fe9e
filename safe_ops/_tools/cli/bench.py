"""Race single ops, or whole models, against stock PyTorch and its peers on this machine."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from ..bench import models, ops, race, report, variants, workloads
from ..charts import check_plot
from . import info

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_LAYOUTS = ("contiguous", "channels_last")


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if len(sizes) < 2 or not all(size.strip().isdigit() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"expected two or more positive sizes, such as 16,3,224,224, not {text!r}")
    return tuple(map(int, sizes))


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--model",
        nargs="+",
        help="torchvision or timm names, or package.module:factory, which may also return inputs and a loss",
    )
    what.add_argument("--op", nargs="+", choices=ops.PASSES, default=["bn_relu", "bn_add_relu"], help="ops to race")
    parser.add_argument("--suite", choices=ops.SUITES, default="quick", help="the ops' shapes (default: quick)")
    parser.add_argument("--shape", type=_shape, nargs="+", help="input shapes (default for models: 16,3,224,224)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, default=["float32"], help="models autocast to 16 bits")
    parser.add_argument("--layout", nargs="+", choices=_LAYOUTS, help="default: both for ops, contiguous for models")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=race.PEERS,
        default=race.PEERS,
        help="default: all that are installed; give no name to race stock alone, which is much quicker",
    )
    parser.add_argument("--inference", action="store_true", help="time models in eval mode, with no gradient")
    parser.add_argument("--rounds", type=int, default=7, help="interleaved rounds (default: 7)")
    parser.add_argument(
        "--most-rounds", type=int, default=0, help="go on up to this many, until a model's ratio is good to 3%%"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a chart (needs matplotlib)")


def _check(arguments: argparse.Namespace) -> torch.device:
    if arguments.rounds < 2:
        raise ValueError("--rounds must be at least 2")
    if arguments.inference and not arguments.model:
        raise ValueError("--inference needs --model")
    check_plot(arguments.plot)
    try:
        return torch.empty(0, device=arguments.device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use --device {arguments.device}: {error}") from None


def _race_ops(arguments: argparse.Namespace, device: torch.device) -> list[race.Result]:
    allocator = "warm" if device.type != "cpu" or race.warm_allocator() else "default"
    dtypes = [getattr(torch, name) for name in arguments.dtype]
    shapes = {op: arguments.shape or ops.shapes_of(op, arguments.suite) for op in arguments.op}
    cases = [case for op in shapes for case in ops.cases([op], shapes[op], dtypes, arguments.layout or _LAYOUTS)]
    peers = race.installed(arguments.peers)
    return [
        dataclasses.replace(result, allocator=allocator)
        for case in tqdm(cases, unit="case", leave=False, disable=None)
        for result in ops.run(case, device, peers, arguments.rounds)
    ]


def _race_models(arguments: argparse.Namespace, device: torch.device) -> list[race.Result]:
    sys.path.insert(0, os.getcwd())  # for package.module:factory
    training = not arguments.inference
    contenders = variants.entrants(race.installed(arguments.peers), training)
    shapes, layouts = arguments.shape or [None], arguments.layout or _LAYOUTS[:1]
    setups = list(itertools.product(arguments.model, shapes, arguments.dtype, layouts))
    races = [
        models.Race(name, workloads.load(name, shape), contenders, device, getattr(torch, dtype), layout, training)
        for name, shape, dtype, layout in tqdm(setups, "checking", unit="model", leave=False, disable=None)
    ]

    def timed(allocator: str) -> list[race.Result]:
        progress = tqdm(races, f"{allocator} allocator", unit="model", leave=False, disable=None)
        return [result for each in progress for result in each.run(arguments.rounds, allocator, arguments.most_rounds)]

    results = timed("default")  # first, because warming cannot be undone
    return results + timed("warm") if device.type == "cpu" and race.warm_allocator() else results


def main(arguments: argparse.Namespace) -> int:
    try:
        device = _check(arguments)
        results = (_race_models if arguments.model else _race_ops)(arguments, device)
    except ValueError as error:
        print(f"safe-ops bench: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        print(json.dumps({"machine": info.facts(), "results": list(map(dataclasses.asdict, results))}, indent=1))
    else:
        print("\n".join(report.table(results)))
    if arguments.plot:
        report.chart(results).savefig(arguments.plot, dpi=110)
    return 0
