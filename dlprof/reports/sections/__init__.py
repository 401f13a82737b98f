"""A `Section` that a module here declares appears in every output, with nothing else to do."""
