# `make docs` builds the manual into site/, which opens from the disk, with no server and no network.
site_name: Lockstep
strict: true
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
hooks: [tools/reference/site.py]
plugins: [search, offline]
theme:
  name: material
  font: false
  features: [content.code.copy, search.highlight, search.suggest]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tasks:
      - tasks/text_classification.md
      - tasks/token_classification.md
      - tasks/question_answering.md
      - tasks/image_classification.md
      - tasks/image_pair_classification.md
      - tasks/detection.md
      - tasks/audio_classification.md
      - tasks/speech_recognition.md
      - tasks/segmentation.md
      - tasks/video_classification.md
      - tasks/tabular.md
      - tasks/embedding.md
      - tasks/chat.md
      - tasks/dpo.md
      - tasks/grpo.md
      - tasks/captioning.md
      - tasks/vqa.md
      - tasks/masked_language_model.md
  - Tutorials: [tutorial.md, tutorial-chat.md, tutorial-ship.md]
  - Coming from: [from-pytorch.md, lightning.md, from-hydra.md]
  - Training: [batch-size.md, mixed-precision.md, early-stopping.md, resuming.md]
  - Tuning: [optimizers.md, learning-rate.md, sweeps.md]
  - Models: [models.md, fine-tuning.md, lora.md, generation.md]
  - Data: [datasets.md, tables.md, sound.md, video.md, large-data.md]
  - Scaling up: [multi-gpu.md, clusters.md, large-models.md, engines.md]
  - Speed and memory: [speed.md, gradient-checkpointing.md, benchmarks.md]
  - Results: [runs.md, logging.md, tracking.md, baselines.md, comparing-runs.md, exactness.md]
  - Using a model: [inference.md, shipping.md, chat-api.md]
  - Your own code: [projects.md, own-task.md, own-objective.md, update-rules.md]
  - Reference:
      - reference.md
      - reference/settings.md
      - reference/commands.md
      - reference/python.md
      - reference/data.md
      - reference/tasks.md
      - reference/models.md
      - reference/losses.md
      - reference/metrics.md
      - reference/rules.md
      - reference/rewards.md
      - reference/lightning.md
      - reference/optim.md
      - reference/training.md
      - reference/distributed.md
      - reference/launchers.md
  - Looking things up: [config.md, troubleshooting.md, glossary.md, changelog.md, development.md]
