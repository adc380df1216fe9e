"""What the commands that draw have in common."""

import importlib.util
from pathlib import Path


def check_plot(path: Path | None) -> None:
    """Raises now if a chart could not be written later."""
    if path is None:
        return
    if not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"matplotlib cannot write {path.suffix} files; try .png or .svg")
