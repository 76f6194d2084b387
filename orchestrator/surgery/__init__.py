"""Rewrites of a trained model that keep its outputs: on modules, and on a spec with its weights."""
