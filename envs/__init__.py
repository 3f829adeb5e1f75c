"""Built-in environments. Each is a function from options to `Splits`."""
