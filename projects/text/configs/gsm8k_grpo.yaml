# train config=gsm8k_grpo dataset.root=GSM8K
# Rewards a language model for solving GSM8K's word problems, with GRPO and LoRA.
defaults:
  - task: grpo

dataset:
  root: ???
  train: train.jsonl.gz
  test: test.jsonl
  val_fraction: 0.04
  prompt_suffix: "\nThink step by step, and end with: The answer is NUMBER."
rewards:
  correct:                    # The last number of a text, against the one that ends the row's solution.
    _target_: framework.rewards.ExactMatch
    pattern: '(?<![\d)])-?\d+(?:,\d{3})*(?:\.\d+)?'
    column_pattern: '#### (.+)'
  format:
    _target_: framework.rewards.Format
    pattern: '.*[Tt]he answer is:? \$?-?\d[\d,.]*'
    weight: 0.2
training:
  evaluation_interval: 100
