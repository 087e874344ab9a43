"""The dynamics, each of which turns a problem into paths."""
