"""Markov moves of one particle in a frozen field, and their tuning."""
