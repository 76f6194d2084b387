"""Composes a config with Hydra, and validates it with pydantic."""
