"""The arithmetic of each optimizer, one family to a file."""
