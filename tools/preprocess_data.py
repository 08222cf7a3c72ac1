"""Index raw files as a dataset. The same as `megalite preprocess`."""

import sys

from megalite.cli import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
