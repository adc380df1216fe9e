"""The releases of PyTorch on which the tests have passed. docs/compatibility.md says which tests."""

import torch

TESTED = ((2, 8), (2, 11), (2, 13), (2, 14))


def is_newer_than_tested() -> bool:
    """A nightly build counts as the release that it leads to."""
    major, minor = torch.__version__.split(".")[:2]
    return (int(major), int(minor)) > max(TESTED)
