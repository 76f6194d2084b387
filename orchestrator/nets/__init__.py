"""The network spec: a list of layers becomes a PyTorch module, with every shape inferred."""
