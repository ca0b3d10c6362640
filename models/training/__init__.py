"""Trains the small verbalizer behind the CPU profile."""
