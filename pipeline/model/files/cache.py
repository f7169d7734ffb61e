"""The cache's records are in pipeline.system.cache."""

from ...system.cache import cache_folder, key_for, load_record, save_record, write_atomically

__all__ = ["cache_folder", "key_for", "load_record", "save_record", "write_atomically"]
