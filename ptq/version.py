"""The release number. Packaging reads it from this file."""

__version__ = "0.1.0"
