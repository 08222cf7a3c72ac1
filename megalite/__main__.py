"""`python -m megalite` is the `megalite` command, in the form that torchrun can launch."""

from megalite.cli import main

if __name__ == "__main__":
    main()
