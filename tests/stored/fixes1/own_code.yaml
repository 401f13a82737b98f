# The fingerprint is that of commit 040ef2c.
version: 1
loaders:
- name: loader
  fixes:
  - workers:
      num_workers: 2
  - one_buffer
  - keep_workers
  proven_on:
    shuffles: false
    dataset: ConcatDataset 9dbd03b32812
    transforms: a0d2894c62ba
    collate: 4ab9ff85e690
    samples: 120
    settings: 1 workers, prefetch 2
    cores: 2
    libraries: ''
