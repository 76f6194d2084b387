"""What a sweep has found: its ranking, the evidence for it, and the report."""
