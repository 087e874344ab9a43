"""What every solver stands on: the target, fields, clouds and replay. No NumPyro here."""
