"""Trains several small trials of a sweep as one stacked model, on a CPU."""
