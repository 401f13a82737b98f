"""Each module here has a `SECTION`, and that alone puts it in every output."""
