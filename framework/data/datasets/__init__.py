"""The shipped datasets, a file each. A new one subclasses `DatasetBuilder`, and is named in `framework.public`."""
