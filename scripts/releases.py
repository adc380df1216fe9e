"""Prints the wheels of a release, as a matrix for GitHub Actions. It needs no torch."""

import ast
import json
from pathlib import Path

TABLE = Path(__file__).resolve().parents[1] / "safe_ops" / "_torch" / "versions.py"
PYTHONS = ("3.10", "3.11", "3.12", "3.13")


def torch_releases() -> tuple[str, ...]:
    """Oldest first. The table is parsed, since importing it would need torch."""
    assignments = (node for node in ast.parse(TABLE.read_text()).body if isinstance(node, ast.Assign))
    return ast.literal_eval(next(node.value for node in assignments if ast.unparse(node.targets[0]) == "RELEASES"))


if __name__ == "__main__":
    print(json.dumps({"torch": torch_releases(), "python": PYTHONS}))
