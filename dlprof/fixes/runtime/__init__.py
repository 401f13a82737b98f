"""What fixes do inside the training's processes. These modules import torch."""
