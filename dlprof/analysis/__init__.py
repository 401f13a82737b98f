"""Statistics and conclusions, as pure functions of records."""
