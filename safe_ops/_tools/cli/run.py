"""Run a script or module under safe_ops.patch(), with no edit to it."""

import argparse
import itertools
from typing import get_args

from ..._guard import patch
from ..._guard.parameters import Policy
from .. import script

# `--recompute` alone may be followed by the script, so it cannot take a value in argparse's way.
_MORE = "--recompute=more"


def with_level_joined(words: list[str]) -> list[str]:
    """Lets `--recompute more` be written with a space too."""
    ours = itertools.takewhile(lambda word: word.startswith("--") or word in ("run", "more", *get_args(Policy)), words)
    for index, pair in enumerate(itertools.pairwise(ours)):
        if "=".join(pair) == _MORE:
            return [*words[:index], _MORE, *words[index + 2 :]]
    return words


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recompute",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="rebuild activations in backward to save memory, as by default, or keep them for speed",
    )
    parser.add_argument(
        _MORE,
        dest="recompute",
        action="store_const",
        const="more",
        help="also run cheap convolutions and matrix products again",
    )
    parser.add_argument(
        "--parameters",
        choices=get_args(Policy),
        help="what to do when backward needs an overwritten parameter (default: warn)",
    )
    script.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    patch(recompute=arguments.recompute, parameters=arguments.parameters)  # exit handlers run under it too
    script.run(arguments)
    return 0
