# What format 1 (Lockstep 0.1.0) meant by each value that a stored run leaves out. A value here never changes.
# A key or an argument that is newer gets a line too, with the value that gives the old behaviour.

settings:
  parameter_groups.no_decay: false
  parameter_groups.layer_decay: null
  parameter_groups.head_lr_multiplier: null
  training.seed: 0
  training.batch_size: 32
  training.micro_batch_size: null
  training.max_updates: null
  training.max_epochs: null
  training.sampling: shuffle
  training.drop_last: false
  training.sort_by_length: false
  training.fixed_shapes: false
  training.precompute_frozen: false
  training.precision: fp32
  training.tf32: convolutions
  training.deterministic: false
  training.fixed_order: false
  training.cpu_threads: auto
  training.compile: false
  training.channels_last: auto
  training.clip_norm: null
  training.sync_batchnorm: false
  training.batchnorm_statistics: rank_zero
  training.meta_init: false
  training.evaluation_interval: null
  training.early_stop.patience: null
  training.early_stop.metric: loss
  training.early_stop.mode: auto
  training.early_stop.min_delta: 0.0
  checkpoint.init_from: null
  generation.max_new_tokens: 128
  generation.min_new_tokens: null
  generation.num_beams: 1
  generation.length_penalty: null
  generation.repetition_penalty: null
  generation.no_repeat_ngram_size: null
  generation.do_sample: false
  generation.temperature: 1.0
  generation.top_k: null
  generation.top_p: null
  generation.seed: null
  generation.num_completions: 1
  generation.batch_size: 64
  generation.val_prompts: null

# Shipped options spelt these values out, and now say `auto`.
now_auto:
  optimizer.lr: 0.001
  scheduler.warmup_updates: 100
  dataset.text_processor.buckets: null
  model.text_encoder.packed: true
  training.sort_by_length: true

# By `_target_`, which may be another library's. A key that Lockstep reads itself, such as `interval`, may stand here.
arguments:
  framework.data.Splits:
    split_by: id
    val_from: null
    check_overlap: false
    val: null
    test: null
    val_fraction: 0.0
    classes: null
    keys: null
    collate_fn: null
    folds: null
    fold: null
  framework.data.Digits:
    shift: 0
    folds: null
    fold: null
  framework.data.FashionMNIST:
    root: null
    url: 'http://fashion-mnist.s3-website.eu-central-1.amazonaws.com'
    checksums: null
    val_fraction: 0.05
    shift: 0
    flip: false
    folds: null
    fold: null
  framework.data.ImageFolder:
    split_by: id
    exclude: null
    check_files: false
    check_overlap: false
    image_processor: null
    val_fraction: 0.1
    test_fraction: 0.1
    classes: null
    train: null
    val: null
    test: null
    folds: null
    fold: null
  framework.data.Annotations:
    image_pairs: false
    columns.start: null
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    sheet: null
    parquet_metadata: none
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    label_separators: ',;|'
    decimal: null
    val: null
    test: null
    root: .
    images: null
    features: null
    audio: null
    videos: null
    quotes: null
  framework.data.VQA2:
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    images: null
    features: null
    train: train2014
    val: val2014
    test: test2015
  framework.data.COCOCaptions:
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    images: null
    features: null
    train: train2017
    val: null
    test: val2017
  framework.data.EasyVQA:
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
  framework.data.HuggingFace:
    image_pairs: false
    columns.start: null
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    label_separators: ',;|'
    decimal: null
    subset: null
    revision: null
    train: train
    val: null
    test: null
  framework.data.Chat:
    date: '2026-01-01'
    template_options: null
    thinks: null
    source_language: null
    target_language: null
    root: .
    tokenizer: null
    characters: null
    max_length: null
    packing: true
    val_fraction: 0.1
    test_fraction: 0.1
    val: null
    test: null
    folds: null
    fold: null
    images: null
    quotes: null
    template: null
    system: null
    prompt_prefix: ''
    prompt_suffix: ''
    image_processor: null
    image_options: null
    reasoning: template
    add_special_tokens: false
    allow_unknown_tokens: true
  framework.data.Text:
    split_by: id
    check_overlap: false
    root: .
    tokenizer: null
    characters: null
    max_length: null
    packing: true
    val_fraction: 0.1
    test_fraction: 0.0
    val: null
    test: null
    column: text
  framework.data.Table:
    image_pairs: false
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    sheet: null
    parquet_metadata: classes
    resist_outliers: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    label_separators: ',;|'
    decimal: null
    val: null
    test: null
    root: .
    images: null
    features: null
    audio: null
    videos: null
    quotes: null
    ignore: []
    day_first: null
    table_columns: null
  framework.data.AudioFolder:
    image_pairs: false
    exclude: []
    check_files: false
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.1
    test_fraction: 0.1
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    label_separators: ',;|'
    decimal: null
    train: null
    val: null
    test: null
    pattern: null
  framework.data.Shards:
    image_pairs: false
    columns.start: null
    split_by: id
    text_pairs: false
    check_columns: false
    check_overlap: false
    words: null
    target_names: null
    classes: null
    image_processor: {_target_: framework.data.ImageProcessor}
    text_processor: {_target_: framework.data.TextProcessor}
    region_processor: {_target_: framework.data.RegionProcessor}
    audio_processor: {_target_: framework.data.AudioProcessor}
    video_processor: {_target_: framework.data.VideoProcessor}
    val_fraction: 0.0
    test_fraction: 0.0
    folds: null
    fold: null
    max_answers: 3129
    mismatch: 0.0
    check_labels: true
    label_separators: ',;|'
    decimal: null
    val: null
    test: null
    root: .
    images: null
    audio: null
    shuffle_buffer: 5000
    shards_at_once: 8
  framework.data.Mixture:
    sampling: proportional
    weights: null
  framework.data.ImageProcessor:
    size: null
    train: null
    eval: null
    mean: null
    std: null
    max_value: null
    preset: null
    draft: false
  framework.data.TextProcessor:
    pairs: false
    tokenizer: null
    max_length: 128
    buckets: [16, 32, 64]
    min_count: 1
    max_words: 30000
    words: null
    mask_probability: 0.0
    padding: null
  framework.data.ChatProcessor:
    date: '2026-01-01'
    template_options: null
    reasoning: template
    thinks: null
    checkpoint_stops: null
    add_special_tokens: false
    cuts_prompts: true
    template: null
    system: null
    prompt_prefix: ''
    prompt_suffix: ''
    seq2seq: false
    continues: false
    own_images: false
    image_tokens: null
    image_processor: null
  framework.data.RegionProcessor:
    max_regions: 100
  framework.data.AudioProcessor:
    sample_rate: null
    max_seconds: 30.0
    mels: 64
    frequency_masks: 0
    time_masks: 0
    mask_share: 0.15
    extractor: null
  framework.data.MixUp:
    alpha: 0.2
    probability: 1.0
    input_key: null
    num_classes: null
    tasks: null
  framework.data.CutMix:
    alpha: 1.0
    probability: 1.0
    input_key: null
    num_classes: null
    tasks: null
  framework.models.MLP:
    hidden: [128]
    dropout: 0.0
  framework.models.ConvNet:
    channels: [32, 64]
    depth: 1
    hidden: 128
    dropout: 0.0
    batch_norm: false
  framework.models.GAN:
    latent_size: 32
    hidden: [128, 128]
  framework.models.TorchvisionClassifier:
    weights: null
    options: null
  framework.models.Unimodal:
    image_pairs: false
    image_encoder: null
    text_encoder: null
    audio_encoder: null
  framework.models.Fused:
    image_pairs: false
    fusion: concat
    size: 512
  framework.models.DualEncoder:
    heads: null
    size: 256
  framework.models.Tabular:
    table_encoder: null
    text_encoder: null
    image_encoder: null
    audio_encoder: null
    size: 256
    video_encoder: null
  framework.models.TopDown:
    size: 1024
    attention: concat
    text_glimpses: null
    dropout: 0.2
  framework.models.VisualBERT:
    name: null
    pretrained: true
    config: null
    vocab_size: null
    pad_id: null
  framework.models.ViLT:
    image_pairs: false
    name: null
    pretrained: true
    config: null
    vocab_size: null
    pad_id: null
  framework.models.ViLBERT:
    size: 768
    layers: 6
    attention_heads: 8
    dropout: 0.1
  framework.models.TransformersModel:
    text_pairs: false
    image_pairs: false
    name: null
    model_class: AutoModelForSequenceClassification
    pretrained: true
    config: null
    inputs: null
    outputs: null
    num_classes: null
    vocab_size: null
    pad_id: null
    classes: null
    attention_mask: true
  framework.models.CausalLM:
    quantize: null
    language_tokens: null
    name: null
    pretrained: true
    config: null
    dtype: float32
    activation_checkpointing: false
    generation_defaults: null
    vocab_size: null
    pad_id: null
    eos_id: null
  framework.models.Seq2Seq:
    quantize: null
    language_tokens: null
    name: null
    pretrained: true
    config: null
    dtype: float32
    activation_checkpointing: false
    generation_defaults: null
    vocab_size: null
    pad_id: null
    eos_id: null
  framework.models.ImageToText:
    quantize: null
    name: null
    image_encoder: null
    image_tokens: 16
    pretrained: true
    config: null
    dtype: float32
    activation_checkpointing: false
    generation_defaults: null
    vocab_size: null
    pad_id: null
    eos_id: null
  framework.models.ConvEncoder:
    channels: [32, 64, 128]
    depth: 1
    grid: null
    frozen: false
  framework.models.RegionEncoder:
    size: 1024
    frozen: false
  framework.models.TorchvisionEncoder:
    weights: null
    options: null
    grid: null
    frozen: false
  framework.models.TimmEncoder:
    pretrained: true
    options: null
    grid: null
    frozen: false
    pooling: mean
  framework.models.BagOfWords:
    size: 300
    frozen: false
  framework.models.LSTMEncoder:
    size: 512
    word_size: 300
    layers: 1
    frozen: false
  framework.models.TransformersEncoder:
    name: null
    pretrained: true
    config: null
    pooling: first
    frozen: false
    vocab_size: null
    pad_id: null
    packed: false
  framework.models.TableEncoder:
    table_columns: null
    size: 256
    blocks: 2
    embedding_size: 16
    frequency_scale: 1.0
    dropout: 0.0
    frozen: false
  framework.models.AudioConvEncoder:
    channels: [128, 128, 192]
    depth: 2
    dropout: 0.0
    frozen: false
  framework.models.TransformersAudioEncoder:
    name: null
    pretrained: true
    config: null
    frozen: false
  framework.models.ClassificationHead:
    num_classes: null
    tasks: null
    hidden: []
    dropout: 0.0
  framework.models.MultiLabelHead:
    num_classes: null
    tasks: null
    hidden: []
    dropout: 0.0
  framework.losses.CrossEntropy:
    output_key: scores
    target_key: targets
    label_smoothing: 0.0
    class_weights: null
    ignore_index: -100
    class_dim: -1
    class_counts: null
    multi_label: false
  framework.losses.BinaryCrossEntropy:
    output_key: scores
    target_key: targets
    label_smoothing: 0.0
    class_weights: null
  framework.losses.Regression:
    kind: mse
    delta: 1.0
    scale: true
    target_std: null
  framework.losses.Contrastive:
    temperature: 0.07
    learn_temperature: true
    image_key: image_embeds
    text_key: text_embeds
    group_key: image_id
  framework.losses.SigLIP:
    temperature: 0.1
    logit_bias: -10.0
    learn_temperature: true
    image_key: image_embeds
    text_key: text_embeds
    group_key: image_id
  framework.losses.ModelLoss:
    output_key: loss
    count_key: null
    reduction: sum
  framework.losses.TensorLoss:
    reduction: null
    output_key: scores
    target_key: targets
  framework.losses.DiscriminatorLoss:
    kind: logistic
  framework.losses.GeneratorLoss:
    kind: logistic
  framework.losses.DistillationLoss:
    temperature: 2.0
    class_dim: -1
  framework.rules.Adversarial:
    n_critic: 1
    gradient_penalty: 0.0
    real_key: null
    condition_key: null
    discriminator_losses: [discriminator]
    generator_losses: [generator]
  framework.rules.Distillation:
    weights: unset
    trust: false
    classes: null
    words: null
  framework.metrics.Accuracy:
    ignore_index: -100
    class_dim: -1
    multi_label: false
  framework.metrics.RecallAtK:
    k: [1, 5, 10]
  framework.metrics.RMSE:
    target_names: []
  framework.metrics.MAE:
    target_names: []
  framework.metrics.R2:
    target_names: []
  framework.metrics.BLEU:
    lowercase: false
    tokenize: 13a
  framework.metrics.ExactMatch:
    ignore_case: false
    pattern: null
  framework.optim.WarmupDecay:
    keeps_changes: false
    warmup_updates: 0
    decay: cosine
    final_factor: 0.0
  framework.training.EMA:
    warmup: false
    decay: 0.999
  framework.training.Profiler:
    skip: 10
    updates: 5
    with_stack: false
