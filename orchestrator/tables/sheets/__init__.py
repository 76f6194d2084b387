"""Reads the files that tables come in."""
