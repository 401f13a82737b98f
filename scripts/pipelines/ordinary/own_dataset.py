"""A hand-written dataset of photographs, which gives dicts."""

from pathlib import Path

from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from common import Clock, arguments


class Photos(Dataset):
    def __init__(self, root, transform):
        self.files, self.transform = sorted(Path(root).rglob("*.jpg")), transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        with Image.open(file) as image:
            pixels = self.transform(image.convert("RGB"))
        return {"image": pixels, "label": int(file.parent.name), "name": file.name}


if __name__ == "__main__":
    args = arguments(workers=1, batch_size=32)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    loader = DataLoader(
        Photos(args.data, transform), args.batch_size, shuffle=True, num_workers=args.workers
    )
    clock = Clock(args)
    for _ in range(90):
        for _batch in loader:
            clock.step()
