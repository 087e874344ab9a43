"""From NumPyro models to targets. The only home of NumPyro's handlers."""
