"""Asynchronous training of click models on Ray actors."""
