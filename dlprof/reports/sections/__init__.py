"""Report sections. Each `Section` that a module here declares is found automatically."""
