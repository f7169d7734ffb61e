"""The portability layer: every call that only some operating systems have."""
