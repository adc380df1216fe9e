"""The releases of PyTorch on which the tests have passed. docs/compatibility.md says which tests."""

import torch

RELEASES = ("2.8.0", "2.11.0", "2.13.0", "2.14.1")  # each gets wheels: scripts/releases.py reads this line
TESTED = tuple(tuple(map(int, release.split(".")[:2])) for release in RELEASES)


def is_newer_than_tested() -> bool:
    """A nightly build counts as the release that it leads to."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) > max(TESTED)
