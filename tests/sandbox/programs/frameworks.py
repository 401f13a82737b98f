"""python frameworks.py NAME: a training that logs and saves at every turn, and resumes."""

import os
import sys
import time

import torch


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.004)
        return {"x": torch.full((4,), index / 64), "labels": torch.tensor(index % 2)}


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}


def lightning(epochs):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        max_epochs=epochs,
        logger=[TensorBoardLogger("runs"), CSVLogger("runs")],
        log_every_n_steps=1,
        callbacks=[ModelCheckpoint("checkpoints", save_last="link", every_n_train_steps=4)],
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(Data(), 4, shuffle=True), ckpt_path="last")


def trainer(epochs):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "runs",
        num_train_epochs=epochs,
        per_device_train_batch_size=4,
        save_steps=4,
        save_total_limit=2,
        logging_steps=1,
        report_to=["tensorboard"],
    )
    resumes = os.path.isdir("runs") and any("checkpoint" in name for name in os.listdir("runs"))
    Trainer(Model(), arguments, train_dataset=Data()).train(resume_from_checkpoint=resumes)


def ranks(epochs):
    from torch.distributed import checkpoint
    from torch.utils.tensorboard import SummaryWriter

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model())
    log = SummaryWriter(f"runs/{torch.distributed.get_rank()}")
    sampler = torch.utils.data.DistributedSampler(data := Data())
    loader = torch.utils.data.DataLoader(data, 4, sampler=sampler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            (loss := model(**batch)["loss"]).backward()
            log.add_scalar("loss", loss.item(), epoch)
        checkpoint.save(model.state_dict(), checkpoint_id="checkpoints")
        checkpoint.load(model.state_dict(), checkpoint_id="checkpoints")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
