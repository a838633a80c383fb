# Video clips, in a folder for each class or in a table
_target_: framework.data.Videos
train: ???
video_processor: {_target_: framework.data.VideoProcessor}
text_processor: {_target_: framework.data.TextProcessor}
audio_processor: {_target_: framework.data.AudioProcessor}
