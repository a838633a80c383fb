# A causal language model of transformers: pretrained, or new from a config
_target_: framework.models.CausalLM
name: null
lora: null
