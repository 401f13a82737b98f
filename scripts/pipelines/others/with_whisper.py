"""Whisper's features, made on the fly by a Hugging Face dataset of 10 s MP3 clips at 48 kHz."""

import shared_loop

# isort: split
import io

import datasets
import numpy as np
import soundfile
import torch
from transformers import WhisperFeatureExtractor

CLIPS, RATE = 192, 48_000
extractor = WhisperFeatureExtractor()


def generate(root):
    rng, clips = np.random.default_rng(0), []
    for number in range(CLIPS):
        tone = np.sin(np.arange(rng.integers(8 * RATE, 12 * RATE)) * (0.02 + number / 4000))
        soundfile.write(
            file := io.BytesIO(), 0.3 * tone + rng.normal(0, 0.05, len(tone)), RATE, format="MP3"
        )
        clips.append({"bytes": file.getvalue(), "path": None})
    tokens = [rng.integers(0, 50_000, rng.integers(10, 40)).tolist() for _ in clips]
    datasets.Dataset.from_dict({"audio": clips, "tokens": tokens}).save_to_disk(root / "speech")


def prepare(rows):
    waves = [each["array"] for each in rows["audio"]]
    features = [extractor(each, sampling_rate=16_000).input_features[0] for each in waves]
    return {"input_features": features, "labels": rows["tokens"]}


def collate(rows):
    labels = [torch.tensor(each["labels"]) for each in rows]
    return {
        "input_features": torch.stack([torch.from_numpy(each["input_features"]) for each in rows]),
        "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def dataset_at(root):
    clips = datasets.load_from_disk(root / "speech")
    return clips.cast_column("audio", datasets.Audio(sampling_rate=16_000)).with_transform(prepare)


def build(root, workers, wrap=lambda dataset: dataset):
    dataset = wrap(dataset_at(root))
    return torch.utils.data.DataLoader(dataset, 8, True, num_workers=workers, collate_fn=collate)


class FeaturesOnce(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows, self.tokens = rows, rows.data.column("tokens").to_pylist()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        features = shared_loop.kept_array(index, lambda: self.rows[index]["input_features"])
        return {"input_features": features, "labels": self.tokens[index]}


def reference(root, workers):
    """Makes each clip's features once."""
    return build(root, workers, FeaturesOnce)


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
