# A folder of sounds, labelled by their subfolders or by a pattern of their names
_target_: framework.data.AudioFolder
root: ???
audio_processor: {_target_: framework.data.AudioProcessor}
