"""LeRobot's dataset, with two H.264 cameras of 640x480 and a chunk of 100 actions.

With EXTRACTED=1, its reference reads frames that were extracted ahead of training.
"""

import os

import shared_loop

# isort: split
import numpy as np
import torch
from lerobot.datasets import video_utils
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERAS, VECTORS = (
    ("observation.images.top", "observation.images.wrist"),
    ("observation.state", "action"),
)
FPS, CHUNK = 30, 100


def generate(root):
    video = {"dtype": "video", "shape": (480, 640, 3), "names": ["height", "width", "channels"]}
    features = {name: dict(video) for name in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": (6,), "names": None} for name in VECTORS}
    options = {"vcodec": "h264", "streaming_encoding": True, "encoder_queue_maxsize": 500}
    writer = LeRobotDataset.create(
        "local/arm", FPS, features, root=root.absolute() / "arm", **options
    )
    for episode in range(3):
        views = {
            name: shared_loop.scene(900, 620, 2 * episode + n) for n, name in enumerate(CAMERAS)
        }
        for t in range(120):
            frame = {
                name: view[t : t + 480, 2 * t : 2 * t + 640].copy() for name, view in views.items()
            }
            frame |= {name: np.random.rand(6).astype("f4") for name in VECTORS}
            writer.add_frame(frame | {"task": "stack the cups"})
        writer.save_episode()
    writer.finalize()


def dataset_at(root):
    chunk = {"action": [step / FPS for step in range(CHUNK)]}
    return LeRobotDataset("local/arm", root=root / "arm", delta_timestamps=chunk)


def build(root, workers):
    return torch.utils.data.DataLoader(dataset_at(root), 8, True, num_workers=workers)


class ColumnsInMemory(torch.utils.data.Dataset):
    def __init__(self, source):
        self.source, self.episodes = source, list(source.meta.episodes)
        self.columns = {name: torch.stack(rows) for name, rows in source.hf_dataset[:].items()}
        self.tasks = list(source.meta.tasks.index)
        self.files = [
            {name: source.root / source.meta.get_video_file_path(nth, name) for name in CAMERAS}
            for nth in range(len(self.episodes))
        ]

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        item = {name: column[index] for name, column in self.columns.items()}
        episode, rows = (
            self.episodes[nth := int(item["episode_index"])],
            index + torch.arange(CHUNK),
        )
        item["action_is_pad"] = rows >= episode["dataset_to_index"]
        item["action"] = self.columns["action"][rows.clamp(max=episode["dataset_to_index"] - 1)]
        for name, file in self.files[nth].items():
            at_s = episode[f"videos/{name}/from_timestamp"] + float(item["timestamp"])
            item[name] = self.frame(file, round(at_s * FPS))
        return item | {"task": self.tasks[int(item["task_index"])]}

    def frame(self, file, number):
        return video_utils._default_decoder_cache.get_decoder(file)[number]


class Extracted(ColumnsInMemory):
    def __init__(self, source):
        from torchcodec.decoders import VideoDecoder

        super().__init__(source)
        files = sorted({file for own in self.files for file in own.values()})
        self.frames = {
            file: shared_loop.kept_array(
                nth, lambda f=file: VideoDecoder(f)[:].contiguous().numpy()
            )
            for nth, file in enumerate(files)
        }

    def frame(self, file, number):
        return torch.from_numpy(self.frames[file][number])


def reference(root, workers):
    """Reads the table once, and sends frames as bytes."""
    kind = Extracted if os.environ.get("EXTRACTED") else ColumnsInMemory
    loader = torch.utils.data.DataLoader(kind(dataset_at(root)), 8, True, num_workers=workers)
    loader.on_arrival = lambda batch: (
        batch | {name: batch[name].float().div_(255) for name in CAMERAS}
    )
    return loader


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
