"""For `midway.py`, a tiny run of each task that format 1 lacked."""

from contextlib import chdir
from pathlib import Path

from tests.support import (
    image_pairs,
    masked_words,
    masks,
    preferences,
    questions,
    rewards,
    shapes,
    speech,
    tagged,
    text_pairs,
    videos,
)
from tests.support.multimodal import write_csv

# Adam would blow up the rounding of a gradient that is really zero, which differs from one processor to another.
_SGD = "optimizer=sgd optimizer.lr=0.05 optimizer.momentum=0"
_LLAMA = "model.name=data/llama model.lora.r=2 generation.max_new_tokens=4"
_BERT = "model.name=data/bert"
_SPEECH = "task=speech_recognition dataset.train=data/transcripts.csv"
_COMMANDS = {
    "dpo": f"task=dpo dataset.train=data/preferences.jsonl {_LLAMA}",
    "grpo": f"task=grpo dataset.train=data/prompts.jsonl {_LLAMA} rewards=length generation.num_completions=2",
    "segmentation": "task=segmentation dataset.train=data/cells model.name=null model.channels=[2,2] dataset.size=16",
    "detection": "task=detection dataset.train=data/objects.json model.name=data/detector",
    "video": "dataset=videos dataset.train=data/clips dataset.video_processor={frames:2,size:16} model=video_fusion "
    "model/video_encoder=conv model.video_encoder.image_encoder.channels=[2] model.video_encoder.motion_size=2",
    "two-images": "task=image_pair_classification dataset.train=data/image_pairs.csv dataset.image_processor.size=8 "
    "model/image_encoder=conv model.image_encoder.channels=[2]",
    "two-texts": f"task=text_classification objective=regression dataset.train=data/scored.csv {_BERT}",
    "entities": f"task=token_classification dataset.train=data/tags.conll {_BERT} dataset.text_processor.max_length=16 "
    "parameter_groups.head_lr_multiplier=1 model.config.initializer_range=1.0",
    "answers": f"task=question_answering dataset.train=data/questions.json {_BERT}",
    "embedding": f"task=embedding dataset.train=data/triplets.csv {_BERT}",
    "masked-words": f"task=masked_language_model dataset.train=data/sentences.txt {_BERT}",
    "whisper": f"{_SPEECH} model.name=data/whisper model.lora.r=2 generation.min_new_tokens=4",
    "ctc": f"{_SPEECH} model.name=data/ctc",
}
COMMANDS = {name: f"{command} {_SGD}" for name, command in _COMMANDS.items()}
QUESTIONS = {
    "dpo": {"text": "the cat sat"},
    "video": {"video": "data/clips/left/0.mp4"},
    "two-images": {"image": "data/pictures/0a.png", "image_pair": "data/pictures/0b.png"},
    "two-texts": {"text": "the cat sat", "text_pair": "a dog ran"},
    "entities": {"text": "Anna Berg left Oslo"},
    "answers": {"question": "Who met Bob?", "context": "Ann met Bob in Rome."},
    "embedding": {"text": "the cat sat"},
    "masked-words": {"text": "the [MASK] met"},
    **{name: {"audio": "data/speech/0.wav"} for name in ("whisper", "ctc")},
}


def write_data():
    with chdir("data"):
        preferences.write_pairs("preferences.jsonl", 36)
        rewards.write_prompts("prompts.jsonl", 60)
        masks.write_masks("cells", 20)
        shapes.write_coco("objects.json", shapes.scenes(20))
        shapes.save_detector("detector", "yolos")
        videos.write_directions("clips", 5, side=16)
        image_pairs.write_table("image_pairs.csv", 20)
        masked_words.save_encoder(folder="bert")
        write_csv("scored.csv", text_pairs.scored(40))
        write_csv("triplets.csv", text_pairs.triplets(40))
        Path("tags.conll").write_text(tagged.conll(tagged.sentences(40)))
        Path("sentences.txt").write_text("\n".join(masked_words.sentences(40)))
        questions.write_squad("questions.json", questions.articles(10))
        speech.write_manifest("transcripts.csv", 12)
        speech.save_whisper("whisper")
        speech.save_ctc("ctc")
