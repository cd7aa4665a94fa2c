"""The shipped search spaces."""

from pathlib import Path

SHIPPED_SPACES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
