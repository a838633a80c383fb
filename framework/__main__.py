"""`python -m framework` is `train`, for torchrun."""

import sys

from framework.cli.train import main

if __name__ == "__main__":
    sys.exit(main())
