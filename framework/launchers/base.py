"""What a launcher is."""

from framework.config.resolved import Config
from framework.factory.components import Components
from framework.launchers.processes.prefork import PreforkedWorker
from framework.run_folder.result import Result


class Launcher:
    """Starts a job's workers, and gives their result. A new one subclasses this, and is named in `framework.public`."""

    runs_in_process = False  # Whether the launching process may itself become a worker.

    @staticmethod
    def prefork_count(workers: int) -> int:
        """Return how many processes to fork before the user's code is imported, for this many workers a node."""
        return 0

    def launch(self, config: Config, components: Components, preforked: list[PreforkedWorker]) -> Result:
        raise NotImplementedError
