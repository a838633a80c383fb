note:
  _target_: src.callbacks.Note
  folder: ${paths.output_dir}
  tags: ${tags}
