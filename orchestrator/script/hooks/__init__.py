"""Makes the libraries that a script uses take part in its trial. A `prepare` gets its module."""
