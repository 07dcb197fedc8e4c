"""`python -m gorgo`."""

import sys

from gorgo.cli import main

if __name__ == "__main__":
    sys.exit(main())
