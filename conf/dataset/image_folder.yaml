# A folder per class, or one flat folder of images.
_target_: dlprof.datasets.image_folder.ImageFolder
root: null          # a folder or a URL; null: sample data, generated once
resolution: 224     # 224, 376x512 (height x width) or native
pipeline: standard  # fast: reduced-size decode, uint8 resize, normalise on the device
copies: 1           # concatenate this many deep copies
transforms:
  - _target_: dlprof.datasets.transforms.Resize  # to 256 for a resolution of 224
    resolution: ${...resolution}
  - _target_: dlprof.datasets.transforms.CenterCrop
    resolution: ${...resolution}
  - _target_: torchvision.transforms.ToTensor
  - _target_: torchvision.transforms.Normalize
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
