"""Trains and sweeps neural networks with Hydra, Ray Tune and MLflow."""

__version__ = "0.1.0"
