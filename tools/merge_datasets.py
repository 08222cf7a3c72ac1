"""Join datasets, such as the parts that --shard made. The same as `megalite merge`."""

import sys

from megalite.cli import main

if __name__ == "__main__":
    main(["merge", *sys.argv[1:]])
