"""Trains several small trials of a sweep as one model."""
