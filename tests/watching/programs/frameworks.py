"""The popular frameworks, one after another in one process, since importing them is slow."""

import io
import tarfile
import tempfile

import datasets
import lightning
import timm.data.loader
import torch
import transformers
import webdataset
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import FakeData
from torchvision.transforms import Compose, ToTensor


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        return self.layer(batch[0]).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(40, 3)), 4, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(12, 3)), 4)


class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


def with_lightning():
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(Lit())


def with_transformers(folder):
    rows = datasets.Dataset.from_dict({"x": [[0.0, 1.0]] * 48})
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "use_cpu": True}
    options |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    transformers.Trainer(
        Regression(2, 1), transformers.TrainingArguments(folder, **options), train_dataset=rows
    ).train()


def with_accelerate():
    prepared = Accelerator(cpu=True).prepare(DataLoader(range(21), 5, num_workers=1))
    for _ in range(2):
        assert sum(len(batch) for batch in prepared) == 21


def with_datasets():
    rows = datasets.Dataset.from_dict({"x": list(range(30))})
    mapped = DataLoader(rows.with_format("torch"), 4)
    streamed = DataLoader(rows.to_iterable_dataset(num_shards=2), 4, num_workers=2)
    assert sum(len(batch["x"]) for loader in (mapped, streamed) for batch in loader) == 60


def with_webdataset(folder):
    for shard in range(2):
        with tarfile.open(f"{folder}/{shard}.tar", "w") as archive:
            for number in range(9):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"7"))
    pipeline = webdataset.WebDataset(f"{folder}/{{0..1}}.tar", shardshuffle=False).decode()
    shards = webdataset.WebLoader(
        pipeline.to_tuple("cls", "cls").batched(4), batch_size=None, num_workers=2
    )
    assert sum(len(labels) for labels, _ in shards) == 18


def with_streaming_trainer(folder):
    rows = datasets.Dataset.from_dict({"y": range(48)}).to_iterable_dataset().map(featurise)
    options = {"per_device_train_batch_size": 6, "dataloader_num_workers": 2, "use_cpu": True}
    options |= {"max_steps": 8, "save_strategy": "no", "report_to": "none"}
    transformers.Trainer(
        Regression(2, 1), transformers.TrainingArguments(folder, **options), train_dataset=rows
    ).train()


def featurise(row):
    return {"x": [0.0, float(row["y"])]}


def with_timm():
    policy = timm.data.rand_augment_transform("rand-m9-n4", {})
    augmented = DataLoader(FakeData(64, (3, 16, 16), transform=Compose([policy, ToTensor()])), 8)
    assert len(list(augmented)) == 8
    endless = timm.data.loader.MultiEpochsDataLoader(range(22), batch_size=4, num_workers=1)
    for _ in range(3):
        assert sum(len(batch) for batch in endless) == 22


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with_lightning()
        with_transformers(folder)
        with_accelerate()
        with_datasets()
        with_webdataset(folder)
        with_timm()
        with_streaming_trainer(folder)
