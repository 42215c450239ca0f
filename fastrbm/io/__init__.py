"""The command line's data files. Nothing here is public API."""
