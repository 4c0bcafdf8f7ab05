"""rawdet's config keys, and loading YAML and LazyConfig files."""

from rawdet.d2.config.defaults import add_rawdet_config
from rawdet.d2.config.loader import find_config, load_config

__all__ = ["add_rawdet_config", "find_config", "load_config"]
