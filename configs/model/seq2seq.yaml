# An encoder and a decoder of transformers, such as T5
_target_: framework.models.Seq2Seq
name: null
lora: null
