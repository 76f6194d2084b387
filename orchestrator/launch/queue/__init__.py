"""A user's queue on one machine: a file for each entry, and a process that sees it through."""
