"""One worker's life: set up, build, train or evaluate, tear down."""
