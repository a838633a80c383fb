import json
from pathlib import Path


class Note:
    def __init__(self, folder, tags):
        self.path, self.tags = Path(folder, "note.json"), tags

    def on_start(self, run):
        parameters = sum(parameter.numel() for parameter in run.model.parameters())
        self.path.write_text(json.dumps({"tags": self.tags, "parameters": parameters}))
