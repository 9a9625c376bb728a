"""python -m attnd, which is the same as attnctl."""

import sys

from attnd.cli import main

if __name__ == "__main__":
    sys.exit(main())
