"""The built-in loop: it trains the model of a config on the data of that config."""
