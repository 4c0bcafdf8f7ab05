#!/usr/bin/env python
"""Train or evaluate with Detectron2's usual flags. The same as `rawdet train --verbose`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a bare checkout runs

from rawdet.cli import main

if __name__ == "__main__":
    main(["train", "--verbose", *sys.argv[1:]])
