"""Settings: frozen groups, the command line that fills them, and the flat `Config` that users' scripts see."""

from megalite.config.args import Config, get_args
from megalite.config.flags import flag
from megalite.config.settings import Settings

__all__ = ["Config", "Settings", "flag", "get_args"]
