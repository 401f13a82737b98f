"""Built-in datasets and their sample data. Modules import torch only when they need it."""
