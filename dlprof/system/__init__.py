"""What dlprof asks of the operating system, on both sides of a measurement."""
