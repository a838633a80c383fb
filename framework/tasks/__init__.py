"""One folder for each kind of job: its rows, processing, model, loss, metrics, predictions and pictures."""
