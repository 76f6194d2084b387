"""Click logs with sparse features."""
