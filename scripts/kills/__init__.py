"""The parts of scripts/random-kills."""
