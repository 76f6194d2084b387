"""What the benchmarks compare orchestrator with, each written as its library's docs advise."""
