# Samples of a chosen cost, so that the true rate is known.
_target_: dlprof.datasets.synthetic.Synthetic
length: 100000
cpu_time: 0.0     # seconds of computing per sample
sleep_time: 0.01  # seconds of sleep per sample
resolution: 32    # each sample is a tensor of channels x height x width, and a label
channels: 3
dtype: float32
