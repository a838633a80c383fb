# 101 million parameters, for memory.
dataset: digits
model: {_target_: workloads.parts.Wide, width: 2048, depth: 24}
callbacks: {peak: {_target_: workloads.parts.PeakMemory}}
training: {batch_size: 256, max_updates: 3, device: cpu}
