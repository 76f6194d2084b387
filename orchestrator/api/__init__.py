"""Each verb as a function. Nothing here prints; progress goes to a listener."""
