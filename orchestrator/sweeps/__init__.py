"""A sweep: what to try next, when to stop a trial, and which one won."""
