"""YAML files and overrides become plain data. No DictConfig leaves this package."""
