# How fast checkpoints load from some storage, and with which reader.
_target_: dlprof.workloads.tensor_load.TensorLoad
_recursive_: false
begin: 1MB        # sizes double from begin to end; KB is 1024 bytes
end: 256MB
dir: .            # on the storage to test
fs_name: null     # a label; null: the filesystem's type
tensors: 1        # more: a mix of sizes, as in a real model
keep: false       # leave <size>.pt and <size>.safetensors in dir
generate: true    # false: read the files that an earlier run kept
path: null        # your own checkpoint instead: a file, a shard index or a folder, or its URL
# Also runai, or your own function of path and device: {_target_: my.load, format: pt, name: mine}
readers: [torch, torch_mmap, safetensors, parallel, raw]
caches: [cold, warm]
repeats: 3
pin_memory: false
