"""A LightningDataModule and a Trainer."""

import lightning
import torch
from torchvision import datasets, transforms

from common import Clock, arguments


class Images(lightning.LightningDataModule):
    def train_dataloader(self):
        transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )
        dataset = datasets.ImageFolder(args.data, transform)
        return torch.utils.data.DataLoader(
            dataset, args.batch_size, shuffle=True, num_workers=args.workers
        )


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(3, 8)

    def training_step(self, batch, _index):
        images, labels = batch
        clock.step()
        return torch.nn.functional.cross_entropy(self.head(images[:, :, 0, 0]), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    args = arguments(workers=0, batch_size=32)
    clock = Clock(args)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=90, accelerator="cpu", **quiet).fit(Classifier(), Images())
