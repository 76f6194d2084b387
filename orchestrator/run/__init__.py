"""The wiring of one run: build, restore, train, save, report."""
