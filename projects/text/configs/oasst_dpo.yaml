# train config=oasst_dpo dataset.root=OASST
# Teaches SmolLM2-135M-Instruct the preferences of OpenAssistant's volunteers, with DPO and LoRA.
defaults:
  - task: dpo

dataset:
  root: ???
  train: train.jsonl
  test: test.jsonl
  max_reply_length: 128       # So that one CPU core can run it.
optimizer:
  lr: 2e-4                    # The run has few updates.
generation:
  max_new_tokens: 128
training:
  sampling: sequential        # A prompt's pairs then share a micro-batch, which computes the prompt and each reply once.
  micro_batch_size: 8
  log_interval: 5
