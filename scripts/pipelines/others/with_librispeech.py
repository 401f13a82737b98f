"""torchaudio's LIBRISPEECH on 12 s FLAC clips, with spectrograms and masks made in collation."""

import shared_loop

# isort: split
import numpy as np
import soundfile
import torch
import torchaudio

CLIPS, RATE = 384, 16_000
mel = torchaudio.transforms.MelSpectrogram(n_mels=80, hop_length=160)
masking = torchaudio.transforms.TimeMasking(40)


def generate(root):
    (folder := root / "LibriSpeech" / "train-clean-100" / "1" / "1").mkdir(parents=True)
    rng, names = np.random.default_rng(0), [f"1-1-{number:04}" for number in range(CLIPS)]
    for number, name in enumerate(names):
        tone = np.sin(np.arange(rng.integers(10 * RATE, 14 * RATE)) * (0.05 + number / 4000))
        soundfile.write(folder / f"{name}.flac", 0.2 * tone + rng.normal(0, 0.02, len(tone)), RATE)
    (folder / "1-1.trans.txt").write_text("".join(f"{name} SOME WORDS\n" for name in names))


def features_of(wave):
    return mel(wave)[0].clamp(min=1e-9).log()


def padded(features):
    return torch.nn.utils.rnn.pad_sequence([masking(each).T for each in features], batch_first=True)


def collate(clips):
    return padded([features_of(wave) for wave, *_ in clips])


def build(root, workers):
    dataset = torchaudio.datasets.LIBRISPEECH(root)
    return torch.utils.data.DataLoader(dataset, 16, True, num_workers=workers, collate_fn=collate)


class FeaturesOnce(torchaudio.datasets.LIBRISPEECH):
    def __getitem__(self, index):
        read = super().__getitem__
        return torch.from_numpy(shared_loop.kept_array(index, lambda: features_of(read(index)[0])))


def reference(root, workers):
    """Makes each clip's spectrogram once."""
    return torch.utils.data.DataLoader(
        FeaturesOnce(root), 16, True, num_workers=workers, collate_fn=padded
    )


if __name__ == "__main__":
    shared_loop.main(generate, build, reference, step_s=0.02)
