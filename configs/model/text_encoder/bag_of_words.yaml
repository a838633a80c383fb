# The mean of word vectors
_target_: framework.models.BagOfWords
