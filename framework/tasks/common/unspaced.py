"""The scripts in which a word may end after any character."""

import re

# These scripts put no spaces between words: Thai, Lao, Burmese, Khmer, Chinese and Japanese, with their punctuation.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U000323af]"
)
