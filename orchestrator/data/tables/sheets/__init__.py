"""Reads tables with pyarrow. Discovery does not enter here, so only a table imports it."""
