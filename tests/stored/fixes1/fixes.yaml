# Written by dlprof fix. Use: dlprof apply fixes.yaml SCRIPT
# Together 2.4x (2.1 to 2.7) on your real script. Its batches are equivalent (512 samples compared).
version: 1
loaders:
- name: train_loader
  fixes:
  - workers:
      num_workers: 2
  - uint8_images
  - jpeg_rows
  proven_on:
    shuffles: true
    dataset: ImageFolder 6672bb23ee11
    transforms: 9ee252f4c804
    collate: 7035ec9d4e1d
    samples: 20000
    settings: 1 workers, prefetch 2
    cores: 2
    libraries: torchvision 0.29, PIL 13.0
- name: val_loader
  fixes:
  - workers:
      num_workers: 2
  - uint8_images
  proven_on:
    shuffles: false
    dataset: ImageFolder 6672bb23ee11
    transforms: 082e9294281d
    collate: 7035ec9d4e1d
    samples: 20000
    settings: 1 workers, prefetch 2
    cores: 2
    libraries: torchvision 0.29, PIL 13.0
