"""Folders that tests read from."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
# Files that earlier releases wrote. They stand for those that users have, so never write them again.
DATA = ROOT / "tests" / "data"
