"""The ways to train an epoch: here, on several workers, fused, or on a parameter server."""
