"""Interrupting a run at a chosen place."""

import signal


class Stops:
    """Once after an update, and once after the first batch of the second epoch's validation."""

    def __init__(self, update=6):
        self._update = update

    def on_start(self, run):
        began_at = run.update

        def after_batch(outputs, batch, batch_idx):
            if run.epoch == 1 and batch_idx == 0 and run.update > began_at:
                run.coordinator.request_pause(signal.SIGTERM)

        run.model.on_validation_batch_end = after_batch

    def after_update(self, run):
        if run.update == self._update:
            run.coordinator.request_pause(signal.SIGTERM)
