# Adds the VQA accuracy of generated answers
answer_accuracy: {_target_: framework.metrics.AnswerAccuracy}
